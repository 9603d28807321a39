"""What TensorRT's ONNX parser documents that it accepts, as rules over a file.

The facts are from the operator table of onnx-tensorrt for TensorRT 10.15. A graph that keeps these
rules has not thereby been built: only TensorRT can show that.
"""

import onnx
from onnx import TensorProto, defs, helper, numpy_helper

FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}
BOOLS = {TensorProto.BOOL}


def _taking(types, operators):
    return dict.fromkeys(operators.split(), types)


# Operator -> the types of its data. This is the table's part that suits a vision network. If, Loop
# and NonZero are left out: their work depends on values, so no CUDA graph can hold them.
OPERATORS = {
    **_taking(
        FLOATS,
        """Acos Asin Atan AveragePool BatchNormalization Ceil Celu Clip Conv ConvTranspose Cos Cosh
        CumSum Einsum Elu Erf Exp Floor Gemm GlobalAveragePool GlobalMaxPool GridSample
        GroupNormalization HardSigmoid HardSwish Hardmax InstanceNormalization IsInf
        LayerNormalization LeakyRelu Log LogSoftmax LpNormalization MatMul MaxPool Mish PRelu
        Reciprocal Resize Round Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh""",
    ),
    **_taking(
        NUMBERS,
        """Abs Add ArgMax ArgMin DepthToSpace Div Equal Greater GreaterOrEqual IsNaN Less
        LessOrEqual Max Mean Min Mod Mul Neg Pad Pow Range ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu
        ScatterElements ScatterND Sign SpaceToDepth Sub Sum TopK""",
    ),
    **_taking(
        NUMBERS | BOOLS,
        """Concat Constant ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity
        OneHot Reshape Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where""",
    ),
    "QuantizeLinear": FLOATS,
    "DequantizeLinear": {TensorProto.INT8},
    **_taking(BOOLS, "And Not Or Xor"),
    "Cast": NUMBERS | BOOLS | {TensorProto.UINT8},
}

# Operator -> attribute -> the values allowed, where it is given.
ATTRIBUTES = {
    "GridSample": {"mode": {"bilinear"}, "padding_mode": {"zeros", "border", "reflection"}},
    "Resize": {
        "antialias": {0},
        "mode": {"nearest", "linear"},
        "keep_aspect_ratio_policy": {"stretch"},
        "coordinate_transformation_mode": {
            "half_pixel",
            "pytorch_half_pixel",
            "asymmetric",
            "align_corners",
        },
    },
    "TopK": {"sorted": {1}},
    "ScatterND": {"reduction": {"none"}},
    "MaxPool": {"dilations": {1}},
    "AveragePool": {"dilations": {1}},
}
RANKS = {"GridSample": {4}, "MaxPool": {4, 5}, "AveragePool": {4, 5}}
ONE_OUTPUT = {"MaxPool", "LayerNormalization"}
# Their second input (axes, depth or K) must be known when the engine is built.
CONSTANT_SECOND = {"CumSum", "OneHot", "Squeeze", "TopK", "Unsqueeze"} | {
    name for name in OPERATORS if name.startswith("Reduce")
}
# The inputs that set an output's shape, which may follow the batch size but never the pixels.
SHAPING = {
    **_taking(slice(1, None), "Expand Reshape Resize Slice Split Tile"),
    **_taking(slice(None), "ConstantOfShape Range"),
    "Pad": slice(1, 2),
}
TOP_K_LIMIT = 3840


def faults(model):
    """One line for each limit that the model breaks."""
    found = []
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    if opsets not in ({"": 18}, {"": 19}):
        found.append(f"the opsets are {opsets}, not 18 or 19")
    graph = _Graph(onnx.shape_inference.infer_shapes(model, data_prop=True).graph)
    found += [
        f"'{name}' is float64" for name, kind in graph.types.items() if kind == TensorProto.DOUBLE
    ]
    for node in model.graph.node:
        if node.domain or node.op_type not in OPERATORS:
            problems = ["is not supported"]
        else:
            rules = (_type_faults, _uint8_faults, _attribute_faults, _shape_faults, _qdq_faults)
            problems = [problem for rule in rules for problem in rule(node, graph)]
        found += [f"{node.op_type} {problem} (at '{node.output[0]}')" for problem in problems]
    return found


class _Graph:
    def __init__(self, graph):
        self.constants = {weight.name: weight for weight in graph.initializer}
        self.from_values = {value.name for value in graph.input}
        for node in graph.node:
            if node.op_type == "Constant":
                self.constants[node.output[0]] = helper.get_attribute_value(node.attribute[0])
            elif node.op_type not in ("Shape", "Size") and self.from_values & set(node.input):
                self.from_values.update(node.output)
        values = (*graph.input, *graph.value_info, *graph.output)
        tensors = {value.name: value.type.tensor_type for value in values}
        self.types = {name: tensor.elem_type for name, tensor in tensors.items()}
        self.ranks = {name: len(tensor.shape.dim) for name, tensor in tensors.items()}
        for weight in graph.initializer:
            self.types[weight.name], self.ranks[weight.name] = weight.data_type, len(weight.dims)

    def number(self, name):
        value = self.constants[name]
        return numpy_helper.to_array(value).item() if isinstance(value, TensorProto) else value[0]


def _type_faults(node, graph):
    names = [name for name in node.input if name]
    if names and (kind := graph.types.get(names[0], 0)) not in OPERATORS[node.op_type]:
        yield f"cannot take {TensorProto.DataType.Name(kind)}"
    # A strongly typed network casts nothing for us, even where ONNX lets two inputs differ.
    formal = defs.get_schema(node.op_type, 18).inputs
    alike = node.op_type in ("Pow", "GridSample", "BatchNormalization")
    groups = {}
    for position, name in enumerate(node.input):
        if name:
            group = "all" if alike else formal[min(position, len(formal) - 1)].type_str
            groups.setdefault(group, set()).add(graph.types.get(name))
    if any(len(types) > 1 for types in groups.values()):
        yield "has inputs of unequal types"


def _uint8_faults(node, graph):
    if any(graph.types.get(name) == TensorProto.UINT8 for name in node.output):
        yield "makes uint8, which only a network input may be"
    if node.op_type == "Cast" and graph.types.get(node.input[0]) == TensorProto.UINT8:
        target = helper.get_node_attr_value(node, "to")
        if target not in FLOATS:
            yield f"turns uint8 into {TensorProto.DataType.Name(target)}, not a float"


def _qdq_faults(node, graph):
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        scale, *zero = (numpy_helper.to_array(graph.constants[name]) for name in node.input[1:])
        if zero and (zero[0].any() or zero[0].dtype != "int8"):
            yield "has a zero point other than an int8 zero"
        if (scale <= 0).any():
            yield "has a scale that is not positive"
        if scale.size > 1 and node.input[0] in graph.from_values:
            yield "has a scale per channel on an activation"


def _attribute_faults(node, _graph):
    limits = ATTRIBUTES.get(node.op_type, {})
    for attribute in node.attribute:
        if attribute.name in limits:
            value = attribute.s.decode() or helper.get_attribute_value(attribute)
            if not set(value if isinstance(value, list) else [value]) <= limits[attribute.name]:
                yield f"has {attribute.name}={value}"


def _shape_faults(node, graph):
    operator = node.op_type
    second = node.input[1] if len(node.input) > 1 else ""
    if operator in RANKS and graph.ranks.get(node.input[0]) not in RANKS[operator]:
        yield f"has an input of rank {graph.ranks.get(node.input[0])}"
    if operator in ONE_OUTPUT and any(node.output[1:]):
        yield "has more than one output"
    if operator == "Squeeze" and not second:
        yield "has no axes"
    if operator in CONSTANT_SECOND and second and second not in graph.constants:
        yield "needs a constant second input"
    elif operator == "TopK" and graph.number(second) >= TOP_K_LIMIT:
        yield f"has a K of {TOP_K_LIMIT} or more"
    if operator in SHAPING and graph.from_values & set(node.input[SHAPING[operator]]):
        yield "has bounds computed from values"
