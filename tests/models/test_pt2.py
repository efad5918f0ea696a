"""Programs of `torch.export`: what is read from them, and that `torch-pt2e` has their bytes."""

import importlib
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import qpool
from qpool import PoolConfig

torch = pytest.importorskip("torch")
importlib.import_module("torch.ao.quantization.fx._decomposed")  # registers the operators
F, OPS = torch.nn.functional, torch.ops.quantized_decomposed
DYNAMIC = torch.export.Dim.DYNAMIC
IMAGE, LINE, VOLUME = (2, 11, 8, 10), (2, 11, 12), (1, 3, 4, 6, 6)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def quantized(pool, out_scale=0.125, low=-128):
    def function(x):
        real = OPS.dequantize_per_tensor(x, 0.125, 3, -128, 127, torch.int8)
        return OPS.quantize_per_tensor(pool(real), out_scale, 3, low, 127, torch.int8)

    return function


def integers(shape=IMAGE):
    return torch.from_numpy(np.random.default_rng(0).integers(-128, 128, shape, np.int8))


def export(function, x=None, dynamic=None):
    example = (integers() if x is None else x,)
    return torch.export.export(Calling(function), example, dynamic_shapes=dynamic and (dynamic,))


def average(x):
    return F.avg_pool2d(x, 2)


def assert_has_pytorchs_bytes(program, x):
    (node,) = qpool.models.read(program)
    expected = program.module()(x).numpy()
    deployed = qpool.Deployment(node, "torch-pt2e")
    assert deployed.is_native
    result = deployed.run(x.numpy().reshape(node.src.shape))
    np.testing.assert_array_equal(result.reshape(expected.shape), expected)


CALLS = {
    "max": (lambda x: F.max_pool2d(x, 2), IMAGE),
    "max dilated": (lambda x: F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True), IMAGE),
    "max of one entry": (lambda x: F.max_pool2d(x, [3], [2]), IMAGE),
    "max with indices": (lambda x: F.max_pool2d(x, 2, return_indices=True)[0], IMAGE),
    "max 1-D": (lambda x: F.max_pool1d(x, 3, 2), LINE),
    "max 3-D": (lambda x: F.max_pool3d(x, 2), VOLUME),
    "avg": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "avg uncounted": (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), IMAGE),
    "avg overridden": (lambda x: F.avg_pool2d(x, 2, divisor_override=6), IMAGE),
    "avg unbatched": (average, LINE),
    "avg 1-D": (lambda x: F.avg_pool1d(x, 2), LINE),
    "avg 3-D": (lambda x: F.avg_pool3d(x, 2), VOLUME),
    "avg padded": (lambda x: average(F.pad(x, (0, 1, 1, 0))), IMAGE),
    "max padded": (lambda x: F.max_pool2d(F.pad(x, (1, 1), value=-np.inf), 2), IMAGE),
    "avg relu6": (lambda x: F.relu6(average(x)), IMAGE),
    "global": (lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1), IMAGE),
    "global 1-D": (lambda x: F.adaptive_avg_pool1d(x, 1), LINE),
    "global 3-D": (lambda x: F.adaptive_avg_pool3d(x, 1), VOLUME),
    "adaptive avg": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), IMAGE),
    "adaptive max": (lambda x: F.adaptive_max_pool2d(x, (3, None)), IMAGE),
    "global max": (lambda x: F.adaptive_max_pool2d(x, 1), IMAGE),
    "mean": (lambda x: x.mean((-1, -2)), IMAGE),
    "mean flattened": (lambda x: x.flatten(2).mean(-1), IMAGE),
    "amax": (lambda x: x.amax((2, 3), keepdim=True), IMAGE),
    "amax twice": (lambda x: x.amax(3).amax(2).relu(), IMAGE),
    "max.dim": (lambda x: x.max(3)[0].max(2)[0], IMAGE),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_has_pytorchs_bytes_before_and_after_decomposition(name):
    pool, shape = CALLS[name]
    program = export(quantized(pool), integers(shape))
    assert_has_pytorchs_bytes(program, integers(shape))
    assert_has_pytorchs_bytes(program.run_decompositions(), integers(shape))


@pytest.mark.parametrize("name", ["avg", "global", "adaptive avg", "mean", "avg padded"])
def test_channels_last_strides_choose_the_kernel(name):
    x = integers((8, 43, 6, 6)).contiguous(memory_format=torch.channels_last)
    program = export(quantized(CALLS[name][0], float(np.float32(0.0417))), x)
    (node,) = qpool.models.read(program)
    assert node.src.layout == "NCHW"
    assert node.steps[0].operator.x.is_channels_last
    assert_has_pytorchs_bytes(program, x)


def test_indices_do_not_depend_on_the_memory_order():
    x = integers().float().contiguous(memory_format=torch.channels_last)
    program = export(lambda x: F.max_pool2d(x, 2, return_indices=True), x)
    (node,) = qpool.models.read(program)
    results = qpool.Deployment(node, "torch-pt2e").run(x.numpy())
    for result, expected in zip(results, program.module()(x), strict=True):
        np.testing.assert_array_equal(result, expected.numpy())


def test_a_node_keeps_the_call_as_it_was_written():
    (node,) = qpool.models.read(export(quantized(lambda x: F.max_pool2d(x, [2]))))
    dequantize, pool, _ = node.operators
    assert (node.operator, node.notes) == ("aten.max_pool2d", ())
    assert node.config == PoolConfig("max", (2, 2), stride=(2, 2))
    assert pool.attributes["kernel_size"] == (2,)
    assert not pool.attributes.get("stride")
    assert (dequantize.attributes["quant_min"], dequantize.attributes["quant_max"]) == (-128, 127)


@pytest.mark.filterwarnings("ignore:No complete tensor")  # the scales are a strided view
@pytest.mark.parametrize("shape", [IMAGE, LINE])
def test_per_channel_scales_are_read_from_buffers_and_constants(shape):
    class PerChannel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scales", torch.linspace(0.01, 0.3, 30)[3::2][: shape[-3]])
            self.zero_points = torch.arange(shape[-3])

        def forward(self, x):
            rest = (self.zero_points, x.dim() - 3, -128, 127, torch.int8)
            real = OPS.dequantize_per_channel(x, self.scales, *rest)
            return OPS.quantize_per_channel(average(real), self.scales, *rest)

    program = torch.export.export(PerChannel(), (integers(shape),))
    (node,) = qpool.models.read(program)
    assert (node.src.quant.axis, len(node.src.quant.scale)) == (1, shape[-3])
    assert_has_pytorchs_bytes(program, integers(shape))


def test_a_scale_that_float32_lacks_is_inverted_as_a_double():
    x, differences = integers((8, 11, 16, 16)), 0
    for scale in (n / 200 for n in range(1, 99)):
        if np.float32(1 / scale) != 1 / np.float32(scale) and not differences:
            function, rounded = (quantized(average, s) for s in (scale, float(np.float32(scale))))
            assert_has_pytorchs_bytes(export(function, x), x)
            differences = int((function(x) != rounded(x)).sum())
    assert differences


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (quantized(average, low=-127), "narrows int8 to the range -127 to 127"),
        (lambda x: average(x.bfloat16()), "has type bfloat16"),
        (lambda x: F.fractional_max_pool2d(x.float(), 2, 3), "may be a pooling operator"),
    ],
)
def test_what_qpool_cannot_express_is_a_problem(function, problem):
    (node,) = qpool.models.read(export(function))
    assert problem in node.problem


def test_the_quantization_is_found_beyond_a_reflecting_pad():
    program = export(quantized(lambda x: average(F.pad(x, (1, 1, 1, 1), "reflect"))))
    for each in (program, program.run_decompositions()):
        (node,) = qpool.models.read(each)
        assert (node.src.shape, node.src.dtype, node.config.padding) == ((2, 11, 10, 12), "int8", 0)


def test_a_normalization_is_no_pool():
    found = qpool.models.survey(export(lambda x: x - x.mean(-1, keepdim=True), torch.ones(2, 5, 8)))
    assert (found.format, found.nodes, found.other_reductions) == ("pt2", (), 1)


def test_pools_in_subgraphs_are_listed():
    def branches(x):
        return torch.cond(x.sum() > 0, lambda x: x.mean((2, 3)), lambda x: x.amax((2, 3)), (x,))

    nodes = qpool.models.read(export(branches, torch.ones(IMAGE)))
    assert [node.config.op for node in nodes] == ["mean", "max"]
    assert all(node.location.graph for node in nodes)


def test_input_shapes_settle_dynamic_sizes():
    def pools(x):
        x = F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 2, ceil_mode=True), (None, 2))
        return F.adaptive_avg_pool2d(x, (x.shape[2] // 2, 1))

    height = torch.export.Dim("height", min=6, max=64)
    program = export(pools, torch.ones(2, 11, 16, 10), {0: DYNAMIC, 2: 2 * height})
    _, adaptive, last = qpool.models.read(program)
    assert (adaptive.src.shape, adaptive.config.output_size) == ((None, 11, None, 5), (None, 2))
    assert "--input-shape" in last.problem
    last = qpool.models.survey(program, input_shapes={"x": (1, 11, 20, 10)}).nodes[-1]
    assert (last.src.shape, last.config.output_size) == ((1, 11, 10, 2), (5, 1))
    for size in (21, 4, 130):
        with pytest.raises(qpool.InputError, match=f"cannot have the size {size}"):
            qpool.models.survey(program, input_shapes={"x": (1, 11, size, 10)})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("pt2") / "net.pt2"
    torch.export.save(export(quantized(average)), path)
    return path


@pytest.fixture(scope="module")
def document(saved):
    with zipfile.ZipFile(saved) as archive:
        return archive.read("net/models/model.json").decode()


def zipped(folder, members):
    with zipfile.ZipFile(folder / "other.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return folder / "other.pt2"


def test_a_file_is_read_without_pytorch_or_unpickling(saved):
    code = (
        "import sys, qpool\n"
        "sys.addaudithook(lambda event, _: event == 'pickle.find_class' and sys.exit(event))\n"
        "print(qpool.models.read(sys.argv[1])[0].operator, {'torch', 'sympy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code, saved], capture_output=True, check=True)
    assert done.stdout.split() == [b"aten.avg_pool2d", b"set()"]


def test_bytes_and_the_older_layout_are_read_alike(saved, document, tmp_path):
    older = zipped(tmp_path, {"serialized_exported_program.json": document})
    for model in (saved.read_bytes(), older, older.read_bytes()):
        assert qpool.models.read(model) == qpool.models.read(saved)


def test_a_cut_or_altered_archive_is_refused(saved, tmp_path):
    content, path = saved.read_bytes(), tmp_path / "bad.PT2"
    for bad in (content[:-40], content[:4], content.replace(b"0.125", b"0.625")):
        path.write_bytes(bad)
        with pytest.raises(qpool.InputError, match=r"bad\.PT2 is damaged"):
            qpool.models.read(path)


def test_other_archives_are_refused(document, tmp_path):
    old = json.dumps(json.loads(document) | {"schema_version": {"major": 5, "minor": 1}})
    for members, message in [
        ({"a/data.pkl": ""}, "holds no exported programs"),
        ({"a/models/x.json": document, "a/models/y.json": document}, "holds 2 exported programs"),
        ({"serialized_exported_program.json": old}, "version 5 of PyTorch's export schema"),
        ({"a/models/model.json": "[" * 10**5}, "not valid JSON"),
    ]:
        with pytest.raises(qpool.InputError, match=message):
            qpool.models.read(zipped(tmp_path, members))


@pytest.mark.parametrize("limit", ["MAX_JSON_BYTES", "MAX_DIRECTORY_BYTES", "MAX_UNPACKED_BYTES"])
def test_an_archive_past_a_limit_is_refused(saved, monkeypatch, limit):
    monkeypatch.setattr(f"qpool.models._pt2.archive.{limit}", 100)
    with pytest.raises(qpool.InputError, match="over the limit of 100"):
        qpool.models.read(saved)


def test_any_wrong_entry_is_read_or_refused(document, tmp_path):
    program, outcomes = json.loads(document), set()
    records = [program]
    for record in records:
        for key in list(record) if isinstance(record, dict) else range(len(record)):
            value = record[key]
            for record[key] in (None, -1, 10**400, "x", [], {}):
                path = zipped(tmp_path, {"a/models/model.json": json.dumps(program)})
                try:
                    outcomes.add(type(qpool.models.read(path)))
                except qpool.InputError:
                    outcomes.add(qpool.InputError)
            record[key] = value
            records += [value] if isinstance(value, dict | list) else []
    assert outcomes == {list, qpool.InputError}


def test_other_targets_get_the_converted_layer(saved):
    report = qpool.audit(saved, ["tflite-xnnpack"])
    assert report.home == "torch-pt2e"
    assert report.layers[0].findings["tflite-xnnpack"].via_converter


def test_inputs_measure_the_effect_on_a_programs_output():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(11, 4, 1)

        def forward(self, x):
            x = OPS.quantize_per_tensor(self.conv(x).relu_(), 0.125, 3, -128, 127, torch.int8)
            x = OPS.dequantize_per_tensor(quantized(average)(x), 0.125, 3, -128, 127, torch.int8)
            return x.max(1)[0].view(x.shape[0], -1)

    x = integers().float() / 16
    program = torch.export.export(Net(), (x,), dynamic_shapes=({0: DYNAMIC},))
    report = qpool.audit(program, ["tflite"], inputs=x.numpy())
    assert report.layers[0].findings["tflite"].on_data
    assert (report.samples, report.notes, report.layers[0].problems) == (2, (), ())
    assert report.effects["tflite"].max_difference == 0.125


def test_what_needs_more_than_a_file_is_refused(saved):
    with pytest.raises(qpool.InputError, match="pass the ExportedProgram itself"):
        qpool.audit(saved, ["tflite"], inputs=integers().numpy())
    with pytest.raises(qpool.InputError, match=r"not a \.pt2 program"):
        qpool.fix_model(saved, "tflite")
    with pytest.raises(qpool.InputError, match=r"pools of a \.pt2 program"):
        qpool.probe(saved)
