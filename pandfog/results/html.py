"""Self-contained, printable pages."""

import base64
import io
from functools import cache

import jinja2
from PIL import Image

from pandfog.results.pictures import LEGEND
from pandfog.results.wording import iso_date, millilitres, percent, person


def render(name: str, package: str = __package__, **values: object) -> str:
    return template(name, package).render(legend=LEGEND, **values)


def template(name: str, package: str = __package__) -> jinja2.Template:
    return _environment(package).get_template(name)


@cache
def _environment(package: str) -> jinja2.Environment:
    loader = jinja2.PackageLoader(package)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters.update(
        data_uri=_data_uri, date=iso_date, person=person, percent=percent, ml=millilitres
    )
    return environment


def _data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
