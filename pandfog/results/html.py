"""Self-contained, printable pages."""

import base64
from functools import cache

import jinja2

from pandfog.results.lobe_diagram import lobe_shapes
from pandfog.results.part_table import HEADINGS, part_rows
from pandfog.results.wording import (
    involvement,
    iso_date,
    likely_range,
    millilitres,
    person,
)


def render(name: str, package: str = __package__, **values: object) -> str:
    """Fill in one of a package's templates."""
    return template(name, package).render(**values)


def template(name: str, package: str = __package__) -> jinja2.Template:
    """Load and compile one of a package's templates."""
    return _environment(package).get_template(name)


@cache
def _environment(package: str) -> jinja2.Environment:
    loader = jinja2.PackageLoader(package)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters.update(data_uri=_data_uri, date=iso_date, person=person, ml=millilitres)
    environment.filters.update(involvement=involvement, range=likely_range)
    environment.filters.update(shapes=lobe_shapes, part_rows=part_rows)
    environment.globals.update(part_headings=HEADINGS)
    return environment


def _data_uri(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
