"""Converts a Flax network to an ONNX graph. The compact network's takes slices of any size.

jax2onnx traces at one image size. Convolutions don't depend on that size, but jax2onnx writes it
into the upsampling operations. Those are therefore traced as opaque functions and then replaced by
ONNX's own operators, which also run faster.
"""

from typing import Any

import jax
import onnx
from jax2onnx import onnx_function, to_onnx
from onnx.helper import make_node

from pandfog.inference.bundle import INPUT, OUTPUT
from pandfog.inference.preprocessing import Preprocessing
from pandfog_model.networks import efficientnet, layers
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
    """Convert a CT network. Its images and its logits are both (1, 3, rows, columns)."""

    def serve(images: jax.Array) -> jax.Array:
        return network(images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)

    side = settings.side or 2 * settings.side_multiple
    shape = (1, 3, side, side)
    model: onnx.ModelProto = to_onnx(
        serve, [shape], opset=OPSET, input_names=[INPUT], output_names=[OUTPUT]
    )
    graph = model.graph
    nodes = [native for node in graph.node for native in _native(node)]
    del graph.node[:], graph.value_info[:], model.functions[:], model.opset_import[:]
    graph.node.extend(nodes)
    graph.initializer.append(
        onnx.helper.make_tensor("twice", onnx.TensorProto.FLOAT, [4], [1, 1, 2, 2])
    )
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    for end in () if settings.side else (*graph.input, *graph.output):
        _, _, rows, columns = end.type.tensor_type.shape.dim
        rows.dim_param, columns.dim_param = "rows", "columns"
    onnx.checker.check_model(model)
    return model


def classifier_graph(network: SqueezeNet, side: int) -> onnx.ModelProto:
    """Convert an X-ray classifier, which maps a (1, side, side, 1) image to class logits."""
    shapes = [(1, side, side, 1)]
    model: onnx.ModelProto = to_onnx(
        network.__call__, shapes, opset=OPSET, input_names=[INPUT], output_names=[OUTPUT]
    )
    return model


def _native(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return ONNX's own operators for a traced upsampling function, or else the node itself.

    ONNX puts channels first, so the operator sits between two transposes. The runtime cancels those
    against the transposes of the neighbouring operators.
    """
    if node.op_type not in UPSAMPLING_OPERATORS:
        return [node]
    operator, more_inputs, attributes = UPSAMPLING_OPERATORS[node.op_type]
    small, large = f"{node.output[0]}_small", f"{node.output[0]}_large"
    return [
        make_node("Transpose", node.input, [small], perm=[0, 3, 1, 2]),
        make_node(operator, [small, *more_inputs], [large], **attributes),
        make_node("Transpose", [large], node.output, perm=[0, 2, 3, 1]),
    ]
