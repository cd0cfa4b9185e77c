"""Opening a NIfTI, NRRD or MetaImage file, on its own or inside an export."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from pandfog.errors import one_line
from pandfog.image.source import Identity, Source
from pandfog.image.volume import Geometry, Volume
from pandfog.scans.archives import Member
from pandfog.scans.members import list_members, no_data_file
from pandfog.scans.volume_files import read_layout, volume_damage_named
from pandfog.scans.volume_files.layout import Layout, not_one_volume
from pandfog.scans.volume_files.voxels import Voxels


def read_volume_file(path: Path, members: Sequence[Member] = (), index: int = 0) -> Volume:
    """Open the volume file at `path`, or the one at `index` among the members of that export."""
    layout, geometry, voxels = open_volume_file(path, members, index)
    if layout.layers != 1:
        raise not_one_volume(str(path), (layout.layers, *layout.shape))
    identity = Identity(name=one_line(path.name))
    source = Source(format=layout.format, identity=identity, nifti_header=layout.nifti_header)
    return Volume(voxels, geometry, source)


def open_volume_file(
    path: Path, members: Sequence[Member] = (), index: int = 0
) -> tuple[Layout, Geometry, Voxels]:
    """Read a volume file's header, check it against the limits, and then open its voxels."""
    name = f"{path}/{members[index].name}" if members else str(path)
    members = members or list_members(path)
    header = members[index]
    with header.open() as file:
        layout = read_layout(file, name)
    columns, rows, planes = layout.shape
    Geometry.checked((planes * layout.layers, rows, columns), layout.affine)
    data = header
    if layout.data_file:
        wanted = posixpath.normpath(
            posixpath.join(posixpath.dirname(header.name), layout.data_file)
        )
        by_name = {posixpath.normpath(member.name): member for member in members}
        if wanted not in by_name:
            raise no_data_file(name, layout.data_file)
        data = by_name[wanted]
    with volume_damage_named(name):
        voxels = Voxels(data.open(), layout, is_on_disk=data.is_on_disk)
    return layout, Geometry.checked((planes, rows, columns), layout.affine), voxels
