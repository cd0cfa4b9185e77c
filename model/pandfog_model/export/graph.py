"""Converts a Flax network to an ONNX graph. The compact networks take any size.

jax2onnx traces at one image size. Convolutions don't depend on that size, but jax2onnx writes it
into the upsampling operations. Those are therefore traced as opaque functions and then replaced by
ONNX's own operators, which also run faster.
"""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import jax
import numpy as np
import onnx
from jax2onnx import onnx_function, to_onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from pandfog.inference.bundle import GUIDE, INPUT, OUTPUT
from pandfog.inference.fissures import SHAPE
from pandfog.inference.preprocessing import Preprocessing
from pandfog.inference.slab import GUIDE_STRIDE
from pandfog_model.networks import efficientnet, layers
from pandfog_model.networks.anatomy import AnatomyNetwork
from pandfog_model.networks.lobes import INPUTS, LobeNetwork
from pandfog_model.networks.multi_decoder import MultiDecoder
from pandfog_model.networks.squeezenet import SqueezeNet

OPSET = 21
UPSAMPLING_OPERATORS: dict[str, tuple[str, list[str], dict[str, Any]]] = {
    "upsample": (
        "Resize",
        ["", "twice"],
        {
            "mode": "nearest",
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "floor",
        },
    ),
    "bilinear": ("Resize", ["", "twice"], {"mode": "linear"}),
    "depth_to_space": ("DepthToSpace", [], {"blocksize": 2}),
}

onnx_function(efficientnet.bilinear)
onnx_function(layers.upsample)
onnx_function(layers.depth_to_space)


def to_graph(network: MultiDecoder, settings: Preprocessing) -> onnx.ModelProto:
    """Convert a lesion network. Its inputs and its logits are (1, channels, rows, columns)."""

    def serve(*inputs: jax.Array) -> jax.Array:
        return network(*(x.transpose(0, 2, 3, 1) for x in inputs)).transpose(0, 3, 1, 2)

    side = settings.side or 2 * settings.side_multiple
    shapes = {INPUT: (1, 3, side, side)}
    if network.guide:
        shapes[GUIDE] = (1, 2, side // GUIDE_STRIDE, side // GUIDE_STRIDE)
    return _converted(serve, shapes, [OUTPUT], free_axes=() if settings.side else (2, 3))


def anatomy_graph(network: AnatomyNetwork, settings: Preprocessing) -> onnx.ModelProto:
    """Convert an anatomy network, whose arrays are (1, slices, rows, columns, channels)."""
    shapes = {INPUT: (1, *[2 * settings.side_multiple] * 3, 1)}
    return _converted(network.__call__, shapes, [OUTPUT, "votes"], free_axes=(1, 2, 3))


def lobe_graph(network: LobeNetwork) -> onnx.ModelProto:
    """Convert a lobe network, whose arrays are laid out as the anatomy network's are."""
    shapes = {INPUT: (1, *SHAPE, INPUTS)}
    return _converted(network.__call__, shapes, [OUTPUT], free_axes=(1, 2, 3))


def _converted(
    function: Callable[..., Any],
    shapes: Mapping[str, tuple[int, ...]],
    outputs: list[str],
    free_axes: tuple[int, ...],
) -> onnx.ModelProto:
    """Trace a function at these shapes, and let the graph take any size along `free_axes`."""
    model: onnx.ModelProto = to_onnx(
        function, [*shapes.values()], opset=OPSET, input_names=[*shapes], output_names=outputs
    )
    graph, axes = model.graph, len(shapes[INPUT]) - 2
    nodes = [native for node in graph.node for native in _native(node, axes)]
    del graph.node[:], graph.value_info[:], model.functions[:], model.opset_import[:]
    graph.node.extend([*filter(None, map(_halved, graph.initializer)), *nodes])
    graph.initializer.append(from_array(np.array([1, 1, *[2] * axes], np.float32), "twice"))
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    for end, axis in product((*graph.input, *graph.output), free_axes):
        end.type.tensor_type.shape.dim[axis].dim_param = f"{end.name}_{axis}"
    onnx.checker.check_model(model)
    return model


def _halved(tensor: onnx.TensorProto) -> onnx.NodeProto | None:
    """Store a kernel in float16 if that loses nothing, and return the node that widens it again."""
    values, name = to_array(tensor), tensor.name
    if values.dtype != np.float32 or values.ndim < 4 or (values.astype(np.float16) != values).any():
        return None
    tensor.CopyFrom(from_array(values.astype(np.float16), f"{name}_half"))
    return make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)


def classifier_graph(network: SqueezeNet, side: int) -> onnx.ModelProto:
    """Convert an X-ray classifier, which maps a (1, side, side, 1) image to class logits."""
    shapes = [(1, side, side, 1)]
    model: onnx.ModelProto = to_onnx(
        network.__call__, shapes, opset=OPSET, input_names=[INPUT], output_names=[OUTPUT]
    )
    return model


def _native(node: onnx.NodeProto, axes: int) -> list[onnx.NodeProto]:
    """Return ONNX's own operators for a traced upsampling function, or else the node itself.

    ONNX puts channels first, so the operator sits between two transposes. The runtime cancels those
    against the transposes of the neighbouring operators.
    """
    if node.op_type not in UPSAMPLING_OPERATORS:
        return [node]
    operator, more_inputs, attributes = UPSAMPLING_OPERATORS[node.op_type]
    small, large = f"{node.output[0]}_small", f"{node.output[0]}_large"
    return [
        make_node("Transpose", node.input, [small], perm=[0, axes + 1, *range(1, axes + 1)]),
        make_node(operator, [small, *more_inputs], [large], **attributes),
        make_node("Transpose", [large], node.output, perm=[0, *range(2, axes + 2), 1]),
    ]
