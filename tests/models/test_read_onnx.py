import sys

import numpy as np
import onnx
import pytest
from model_files import write_onnx, write_qdq_onnx

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool.models import NodeLocation, PoolingNode, read

CONSTANTS = "float s = {0.5}, uint8 z = {3}, float t = {0.25}, uint8 u = {7}"
FIRST, SECOND = QuantParams(0.5, 3), QuantParams(0.25, 7)
MAX = "MaxPool <kernel_shape = [2, 2], strides = [2, 2]>"
FLOATS, BYTES = "float[N, 2, 8, 8] x", "uint8[N, 2, 8, 8] x"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def nodes(path):
    def nodes(body, inputs=FLOATS, *, constants="", outputs="y", functions="", opset=21):
        declared = ", ".join(filter(None, [CONSTANTS, constants]))
        text = f"g ({inputs}) => ({outputs}) <{declared}> {{ {body} }} {functions}"
        return read(write_onnx(path, text, opset=opset))

    return nodes


def test_a_qdq_node_has_the_integer_tensors(path):
    write_qdq_onnx(path, out_quant=(0.2, 5), kernel_shape=[3, 2], pads=[1, 0, 2, 1])
    expected = PoolingNode(
        "pool",
        TensorInfo((None, 16, 8, 8), "int8", "NCHW", QuantParams(0.1, -128)),
        TensorInfo((None, 16, 9, 8), "int8", "NCHW", QuantParams(0.2, 5)),
        PoolConfig("avg", (3, 2), stride=(1, 1), padding=((1, 2), (0, 1))),
        index=1,
        operator="AveragePool",
        input="x",
        output="y",
        is_qdq=True,
    )
    assert read(path) == [expected]


@pytest.mark.parametrize(
    ("operator", "config", "plane"),
    [
        ("GlobalAveragePool", PoolConfig("avg", "global"), 1),
        ("GlobalMaxPool", PoolConfig("max", "global"), 1),
        ("GlobalLpPool", PoolConfig("l2", "global"), 1),
        (
            'LpPool <kernel_shape = [2], strides = [2], auto_pad = "SAME_LOWER">',
            PoolConfig("l2", (2,), stride=(2,), padding="same_lower"),
            5,
        ),
        (
            "MaxPool <kernel_shape = [2], strides = [4], dilations = [2], ceil_mode = 1>",
            PoolConfig("max", (2,), stride=(4,), dilation=(2,), ceil_mode=True),
            3,
        ),
        (
            'AveragePool <kernel_shape = [3], auto_pad = "VALID", count_include_pad = 1>',
            PoolConfig("avg", (3,), stride=(1,), padding="valid", count_include_pad=True),
            7,
        ),
    ],
)
def test_attributes_and_their_defaults(nodes, operator, config, plane):
    (node,) = nodes(f"y = {operator} (x)", "float[1, 2, 9] x")
    assert (node.name, node.config, node.is_qdq) == ("y", config, False)
    assert node.dst == TensorInfo((1, 2, plane), "float32", "NCW")


def test_invalid_values_are_left_for_validate(path):
    (node,) = read(write_qdq_onnx(path, quant=(0, 0), kernel_shape=[2, 2], strides=[0, 1]))
    assert (node.problem, node.config.stride, node.src.quant.scale) == (None, (0, 1), 0)
    assert not qpool.validate(node.src, node.config, dst=node.dst)


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ("y = GlobalLpPool <p = 3> (x)", "p=3"),
        ("y = MaxPool (x)", "kernel_shape"),
        ("y = MaxPool <kernel_shape = [2.0, 2.0]> (x)", "integers"),
        ("y = MaxPool <kernel_shape = [2, 2], pads = [1]> (x)", "pads"),
        ('y = MaxPool <kernel_shape = [2, 2], auto_pad = "SAME"> (x)', "auto_pad"),
        ("y = com.microsoft.MaxpoolWithMask (x, x)", "MaxpoolWithMask"),
        ('y = local.ATen <operator = "adaptive_avg_pool2d"> (x)', "adaptive_avg_pool2d"),
        ("a = local.Unknown (x) y = GlobalMaxPool (a)", "rank"),
        (f"a = local.Unknown (x) y = {MAX} (a)", "type"),
        ("a = Shape (x) y = ReduceMean (x, a)", "axes"),
        (
            "a = local.Unknown (x) b = Constant <value_ints = [2, 3]> () y = ReduceMean (a, b)",
            "rank",
        ),
        (
            f"q, a, b = DynamicQuantizeLinear (x) d = DequantizeLinear (q, a, b) y = {MAX} (d)",
            "scale",
        ),
        (f"p = {MAX} (x) y = QuantizeLinear <block_size = 2> (p, s)", "blocked"),
        (f"p = {MAX} (x) y = QuantizeLinear <output_dtype = 22> (p, s)", "INT4"),
        (f"p = {MAX} (x) y = QuantizeLinear <output_dtype = 17> (p, s)", "FLOAT8"),
        ("p, y = MaxPool <kernel_shape = [2, 2], storage_order = 1> (x)", "column-major"),
    ],
)
def test_an_unreadable_node_is_listed_with_its_problem(nodes, body, word):
    assert word in nodes(body)[-1].problem


@pytest.mark.parametrize(("outputs", "has_indices"), [("y", False), ("y, i", True)])
def test_indices_count_only_when_used(nodes, outputs, has_indices):
    assert nodes(f"y, i = {MAX} (x)", outputs=outputs)[0].has_indices == has_indices


def test_a_qdq_output_may_stay_in_float(nodes):
    body = f"d = DequantizeLinear (x, s) p = {MAX} (d) r = Neg (p) y = QuantizeLinear (r, s)"
    (node,) = nodes(body, BYTES)
    assert (node.src.quant, node.output, node.is_qdq) == (QuantParams(0.5, 0), "p", True)
    assert node.dst == TensorInfo((None, 2, 4, 4), "float32", "NCHW")


@pytest.mark.parametrize(
    ("quantize", "dtype", "quant"),
    [
        ("y = QuantizeLinear (p, s)", "uint8", QuantParams(0.5)),
        ("y = QuantizeLinear <output_dtype = 5> (p, s)", "int16", QuantParams(0.5)),
        ("y = com.microsoft.QuantizeLinear (p, s, z)", "uint8", FIRST),
        ("c = Cast <to = 3> (z) i = Identity (s) y = QuantizeLinear (p, i, c)", "int8", FIRST),
        (
            "c = Constant <value = float[2] {1, 2}> () y = QuantizeLinear (p, c)",
            "uint8",
            QuantParams((1, 2), (0, 0), axis=1),
        ),
    ],
)
def test_forms_of_quantize_linear(nodes, quantize, dtype, quant):
    (node,) = nodes(f"p = {MAX} (x) {quantize}")
    assert node.src == TensorInfo((None, 2, 8, 8), "float32", "NCHW")
    assert node.dst == TensorInfo((None, 2, 4, 4), dtype, "NCHW", quant)


@pytest.mark.parametrize(
    ("before", "shape"),
    [
        ("a = com.microsoft.QLinearAdd (x, s, z, x, s, z, t, u)", (None, 2, 8, 8)),
        ("a = com.microsoft.QLinearSigmoid (x, s, z, t, u)", (None, 2, 8, 8)),
        ("a = com.microsoft.QLinearConcat <axis = 1> (t, u, x, s, z, x, s, z)", (None, 4, 8, 8)),
        (
            "d = com.microsoft.DequantizeLinear (x, s, z) q = QuantizeLinear (d, t, u)"
            "a = Transpose <perm = [0, 2, 1, 3]> (q)",
            (None, 8, 2, 8),
        ),
    ],
)
def test_bare_integers_are_traced_upstream(nodes, before, shape):
    (node,) = nodes(f"{before} y = {MAX} (a)", BYTES)
    assert node.src == TensorInfo(shape, "uint8", "NCHW", SECOND)
    assert (node.dst.quant, node.is_qdq) == (SECOND, False)


@pytest.mark.parametrize(
    ("after", "quant"),
    [
        ("f = Flatten (p) y = DequantizeLinear (f, t, u)", SECOND),
        ("o = Abs (p) y = com.microsoft.QLinearAdd (o, s, z, p, t, u, s, z)", SECOND),
        ("y = Abs (p)", None),
    ],
)
def test_bare_integers_are_otherwise_traced_downstream(nodes, after, quant):
    (node,) = nodes(f"p = {MAX} (x) {after}", BYTES)
    assert (node.src.quant, node.problem) == (quant, None)


def test_channels_last_operators(nodes):
    first, second, third = nodes(
        "a = com.microsoft.NhwcMaxPool <kernel_shape = [3, 1]> (x)"
        "b = com.microsoft.QLinearAveragePool <kernel_shape = [1, 3], channels_last = 1> "
        "(a, s, z, t, u)"
        "y = com.microsoft.QLinearGlobalAveragePool <channels_last = 1> (b, t, u, s, z)",
        "uint8[1, 8, 8, 2] x",
    )
    assert first.dst == second.src == TensorInfo((1, 6, 8, 2), "uint8", "NHWC", FIRST)
    assert second.dst == third.src == TensorInfo((1, 6, 6, 2), "uint8", "NHWC", SECOND)
    assert third.dst == TensorInfo((1, 1, 1, 2), "uint8", "NHWC", FIRST)


@pytest.mark.parametrize(("opset", "rank"), [(10, 2), (11, 1), (21, 2), (21, 3)])
def test_shapes_pass_a_channels_last_global_pool(nodes, opset, rank):
    pool = "com.microsoft.QLinearGlobalAveragePool <channels_last = 1>"
    body = f"a = {pool} (x, s, z, s, z) y = {pool} (a, s, z, s, z)"
    first, second = nodes(body, f"uint8[N, {'8, ' * rank}2] x", opset=opset)
    assert first.dst == second.src


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    ("shape", "before", "axes", "layout"),
    [
        ("2, 4, 6, 8", "Relu (x)", [-1, -2], "NCHW"),
        ("2, 4, 6, 8", "Relu (x)", [1, 2], "NHWC"),
        ("2, 4, 6, 8", "Relu (x)", [1], None),
        ("2, 4, 6, 8", "Relu (x)", [1, 2, 3], None),
        ("2, 4, 6, 8", f"{MAX} (x)", [1, 2], None),
        ("2, 4, 6, 8", f"{MAX} (x) c = Transpose <perm = [0, 2, 3, 1]> (b)", [1, 2], "NHWC"),
        ("2, 4, 6, 8", f"{MAX} (x) c = Transpose <perm = [0, 2, 3, 1]> (b)", [2, 3], None),
        ("2, 4, 6, 8, 3", "Relu (x)", [2, 3, 4], "NCDHW"),
        ("2, 4, 6", "Relu (x)", [-1], None),
        ("2, 4, 6", "Relu (x)", [1], "NWC"),
        ("2, 4, 6", "MaxPool <kernel_shape = [2]> (x) c = Relu (b)", [-1], "NCW"),
        ("2, 4, 6", "InstanceNormalization (x, s, s)", [-1], "NCW"),
        ("2, 4, 6", "InstanceNormalization (x, s, s)", [1], None),
        ("2, 4", "Relu (x)", [1], None),
    ],
)
def test_only_a_spatial_mean_is_listed(nodes, opset, shape, before, axes, layout):
    x = "c" if "c =" in before else "b"
    mean = f"y = ReduceMean <keepdims = 0, axes = {axes}> ({x})"
    if opset >= 18:
        mean = f"a = Constant <value_ints = {axes}> () y = ReduceMean <keepdims = 0> ({x}, a)"
    found = nodes(f"b = {before} {mean}", f"float[{shape}] x", opset=opset)
    config = PoolConfig("mean", "global", keep_dims=False)
    assert [(n.src.layout, n.dst.layout, n.config) for n in found if n.name == "y"] == (
        [(layout, "NC", config)] if layout else []
    )


@pytest.mark.parametrize("noop", [0, 1])
def test_a_mean_without_axes_is_not_listed(nodes, noop):
    assert nodes(f"y = ReduceMean <noop_with_empty_axes = {noop}> (x)") == []


def test_reduce_max_is_a_global_max(path):
    (node,) = read(write_qdq_onnx(path, op="ReduceMax"))
    assert (node.config, node.dst.shape) == (PoolConfig("max", "global"), (None, 16, 1, 1))


def test_stale_shapes_give_way_to_inferred_ones(nodes):
    (node,) = nodes("a = Relu (x) y = GlobalMaxPool (a)", constants="float[1, 2, 5, 5] a")
    assert node.src.shape == (None, 2, 8, 8)


def test_recorded_shapes_bridge_an_unknown_operator(nodes):
    body = "a = local.Unknown (x) b = Relu (a) y = GlobalMaxPool (b)"
    assert nodes(body, constants="float[1, 2, 5, 5] a")[-1].src.shape == (1, 2, 5, 5)


def test_a_computed_shape_is_followed_in_an_old_opset(nodes):
    (node,) = nodes(
        "all = Shape (x) n = Gather (all, zero) batch = Unsqueeze <axes = [0]> (n)"
        "shape = Concat <axis = 0> (batch, rest) a = Reshape (x, shape) y = GlobalMaxPool (a)",
        constants="int64 zero = {0}, int64[3] rest = {8, 4, 4}",
        opset=11,
    )
    assert node.src.shape == (None, 8, 4, 4)


PADDED = """zeros = ConstantOfShape <value = int64[1] {0}> (four)
    all = Concat <axis = 0> (given, zeros) pairs = Reshape (all, rows)
    turned = Transpose (pairs) pads = Reshape (turned, flat) a = Pad (x, pads)"""
HALVED = """all = Shape (x) c = Gather (all, one) half = Div (c, two)
    a = Slice (x, zero, half, one)"""
REGROUPED = """all = Shape (x) n = Gather (all, zero)
    shape = Concat <axis = 0> (n, flat, four, four) a = Reshape (x, shape)"""
BATCH_AS_CHANNELS = "shape = Concat <axis = 0> (one, flat, four, four) a = Reshape (x, shape)"


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (PADDED, (None, 5, 8, 8)),
        (HALVED, (None, 1, 8, 8)),
        (REGROUPED, (None, 8, 4, 4)),
        (BATCH_AS_CHANNELS, (1, None, 4, 4)),
    ],
    ids=["padded", "halved", "regrouped", "batch as channels"],
)
def test_computed_sizes_are_fixed_unless_the_batch_decides_them(nodes, opset, body, shape):
    scalars = {"zero": 0, "one": 1, "two": 2, "four": 4, "flat": -1}
    constants = ", ".join(f"int64[1] {name} = {{{value}}}" for name, value in scalars.items())
    constants += ", int64[4] given = {0, 0, 1, 2}, int64[2] rows = {-1, 2}"
    (node,) = nodes(f"{body} y = GlobalMaxPool (a)", constants=constants, opset=opset)
    assert node.src.shape == shape


@pytest.mark.parametrize("operator", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_shapes_pass_the_normalizations_of_onnx_runtime(nodes, operator):
    (node,) = nodes(f"a = {operator} (x, s) y = GlobalMaxPool (a)", opset=13)
    assert node.src == TensorInfo((None, 2, 8, 8), "float32", "NCHW")


def test_nodes_need_not_be_sorted(nodes):
    assert nodes("y = GlobalMaxPool (a) a = Relu (x)")[0].src.shape == (None, 2, 8, 8)


def test_pools_in_branches_see_the_outer_graph(nodes):
    first, second = nodes(
        f"""d = DequantizeLinear (x, s, z)
        y = If (c) <then_branch = a () => (p) {{ r = Neg (d) p = {MAX} (r) }},
                    else_branch = b () => (p) {{ p = {MAX} (d) }}>""",
        f"{BYTES}, bool c",
    )
    assert (first.index, first.src) == (1, TensorInfo((None, 2, 8, 8), "float32", "NCHW"))
    assert (second.index, second.input, second.src.quant) == (0, "x", FIRST)


def function(body, opset=21):
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    return f"{header} Down <k> (a) => (b) {{ {body} }}"


def test_local_functions_are_inlined(nodes):
    body = "h = local.Down <k = [2, 2]> (x) y = local.Down <k = [3, 3]> (h)"
    found = nodes(body, functions=function("b = MaxPool <kernel_shape: ints = @k> (a)"))
    assert [node.dst.shape for node in found] == [(None, 2, 7, 7), (None, 2, 5, 5)]


def test_a_functions_default_attribute_holds_where_a_call_gives_none(nodes):
    down = function("b = MaxPool <kernel_shape = [2, 2], strides: ints = @k> (a)")
    body = "h = local.Down (x) y = local.Down <k = [1, 3]> (h)"
    found = nodes(body, functions=down.replace("<k>", "<k: ints = [2, 2]>"))
    assert [node.config.stride for node in found] == [(2, 2), (1, 3)]


def test_locations_lead_through_calls_and_branches(nodes):
    found = nodes(
        f"""q = QuantizeLinear (p, s) d = DequantizeLinear (x, s) r = Abs (d) p = {MAX} (d)
        h = local.Down (r)
        y = If (c) <then_branch = a () => (u1) {{ v = Abs (h) u1 = local.Down (v) }},
                    else_branch = b () => (u2) {{ u2 = {MAX} (d) }}>""",
        f"{BYTES}, bool c",
        outputs="y, q",
        functions=function("e = Abs (a) f = Abs (e) b = GlobalMaxPool (f)"),
    )
    assert [node.location for node in found] == [
        NodeLocation((), (0, 1, 3)),
        NodeLocation((4, "Down"), (2,)),
        NodeLocation((5, "then_branch", 1, "Down"), (2,)),
        NodeLocation((5, "else_branch"), (0,)),
    ]


def test_a_pool_that_reaches_out_of_a_function_is_located_at_the_call(nodes):
    body = "d = DequantizeLinear (x, s) p = local.Down (d) y = QuantizeLinear (p, s)"
    (node,) = nodes(body, BYTES, functions=function("b = GlobalMaxPool (a)"))
    assert (node.input, node.output, node.location) == ("x", "y", NodeLocation((), (0, 1, 2)))


def test_a_function_may_be_unsorted_and_have_outputs_that_a_call_omits(nodes):
    down = function("b, i = MaxPool <kernel_shape = [2, 2]> (e) e = Abs (a)")
    (node,) = nodes("y = local.Down (x)", functions=down.replace("=> (b)", "=> (b, i)"))
    assert (node.dst.shape, node.has_indices) == ((None, 2, 7, 7), False)
    assert node.location == NodeLocation((0, "Down"), (0,))


def test_a_function_that_is_given_a_graph_is_a_problem(nodes):
    down = function("p = GlobalMaxPool (a) b = SequenceMap <body: graph = @k> (p)")
    (node,) = nodes("y = local.Down <k = h (i) => (o) { o = Abs (i) }> (x)", functions=down)
    assert "cannot be inlined" in node.problem


def test_a_function_that_nothing_calls_has_no_pools(nodes):
    assert nodes("y = Relu (x)", functions=function("b = GlobalMaxPool (a)", 13)) == []


def test_a_function_of_another_opset_is_a_problem(nodes):
    (node,) = nodes("y = local.Down (x)", functions=function("b = GlobalMaxPool (a)", 13))
    assert "local function Down" in node.problem
    assert node.location == NodeLocation((0, "Down"), (0,))


def test_a_recursive_function_is_refused(nodes):
    with pytest.raises(ValueError, match="calls itself"):
        nodes("y = local.Down (x)", functions=function("b = local.Down (a)"))


def test_names_need_not_be_utf8(path):
    content = write_qdq_onnx(path).read_bytes()
    path.write_bytes(content.replace(b"pool", b"po\xffl").replace(b"real_x", b"real\xff\xfe"))
    (node,) = read(path)
    assert (node.name, node.problem, node.src.shape) == ("po\\xffl", None, (None, 16, 8, 8))


def test_a_model_proto_is_read_and_left_unchanged(path):
    text = f"g ({FLOATS}) => (y) {{ y = local.Down (r) r = Relu (x) }}"
    model = onnx.load(write_onnx(path, text + function("b = GlobalMaxPool (a)")))
    model.opset_import[0].domain = "ai.onnx"
    before = model.SerializeToString()
    assert read(model) == read(path) != []
    assert model.SerializeToString() == before


def test_sparse_tensors_and_binary_attributes_do_no_harm(path, caplog):
    text = f"g ({FLOATS}) => (y) {{ a = Add (x, w) b = local.Words (a) y = GlobalMaxPool (a) }}"
    model = onnx.load(write_onnx(path, text.replace("Words (a)", "Words (w)")))
    values = onnx.numpy_helper.from_array(np.ones(1, "f4"), "w")
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.arange(1)), [8])
    model.graph.sparse_initializer.append(sparse)
    for name, value in {"one": b"\xff", "many": [b"\xff"], "sparse": sparse}.items():
        model.graph.node[1].attribute.append(onnx.helper.make_attribute(name, value))
    (node,) = read(model)
    assert (node.src.shape, caplog.text) == ((None, 2, 8, 8), "")


def calls_made(action):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    ("first", "link", "last"),
    [
        ("QuantizeLinear (x, s)", "MaxPool <kernel_shape = [1, 1]>", "Identity ({})"),
        ("Cast <to = 2> (x)", "MaxPool <kernel_shape = [1, 1]>", "DequantizeLinear ({}, s)"),
        ("Relu (x)", "local.Down", "Identity ({})"),
    ],
    ids=["scale before", "scale after", "calls"],
)
def test_the_work_is_linear_in_the_number_of_nodes(nodes, first, link, last):
    def work(count):
        chain = " ".join(f"t{n + 1} = {link} (t{n})" for n in range(count))
        body = f"t0 = {first} {chain} y = {last.format(f't{count}')}"
        down = function("e = Abs (a) b = GlobalMaxPool (e)")
        found = []
        calls = calls_made(lambda: found.extend(nodes(body, functions=down)))
        assert [node.problem for node in found] == [None] * count
        return calls

    work(1)  # the first reading imports modules
    small, medium, large = work(20), work(60), work(100)
    assert large - medium == pytest.approx(medium - small, rel=0.01)


def write_with_external_data(path, size_threshold):
    text = """g (float[1, 2, 8, 8] x, float[64, 2, 3, 3] w, float s) => (y) {
        c = Conv (x, w) p = GlobalAveragePool (c) y = QuantizeLinear (p, s) }"""
    model = onnx.load(write_onnx(path, text))
    for name, values in {"w": np.ones((64, 2, 3, 3), "f4"), "s": np.float32(0.5)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(
        model, path, save_as_external_data=True, location="data", size_threshold=size_threshold
    )
    return path


def test_missing_weights_do_not_matter(path):
    whole = read(write_with_external_data(path, 1024))
    path.with_name("data").unlink()
    assert read(path) == whole
    assert (whole[0].src.shape, whole[0].problem) == ((1, 64, 6, 6), None)


def test_a_scale_is_read_from_external_data(path, monkeypatch):
    monkeypatch.chdir(write_with_external_data(path, 0).parent)
    assert read(path.name)[0].dst.quant == QuantParams(0.5)
    path.with_name("data").unlink()
    assert "'s' cannot be loaded" in read(path)[0].problem


def test_external_data_is_not_looked_for_without_a_path(path, monkeypatch):
    monkeypatch.chdir(write_with_external_data(path, 0).parent)
    assert "by its path" in read(path.read_bytes())[0].problem


@pytest.mark.parametrize("is_absolute", [False, True])
def test_external_data_outside_the_folder_is_not_read(path, is_absolute):
    model = onnx.load(write_with_external_data(path, 0), load_external_data=False)
    location = str(path.with_name("data")) if is_absolute else "../data"
    model.graph.initializer[1].external_data[0].value = location
    moved = path.parent / "inner" / path.name
    moved.parent.mkdir()
    moved.write_bytes(model.SerializeToString())
    (node,) = read(moved)
    assert "'s' cannot be loaded" in node.problem
    assert node.dst.quant is None
