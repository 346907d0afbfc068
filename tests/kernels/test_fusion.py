"""`convert(fuse=True)` fuses what it can prove safe, and never changes a result."""

import ast
import copy
import gc
import importlib.util
import linecache
import pickle
import weakref

import pytest
import torch
from torch import fx, nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from normlab_kernels import convert, fusion_report, revert
from tests.kernels.contract.harness import assert_identical, randomized
from tests.kernels.contract.inputs import channels_last

RELU, ADD = "norm + ReLU", "norm + add + ReLU"
BLOCKS = {}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.shortcut = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        self.norm, self.relu, self.pool = nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 1, 1)
        self.identity, self.absent = nn.Identity(), None

    def forward(self, x):
        return self.compute(x)


def block(expected):
    """Make a block of this method. `expected` is what it should fuse into, or None."""

    def register(method):
        BLOCKS[method.__name__] = type(method.__name__, (Block,), {"compute": method}), expected

    return register


@block(RELU)
def nested_calls(self, x):
    return self.shortcut(self.pool(self.relu(self.norm(self.conv(x)))))


@block(RELU)
def relu_function(self, x):
    return self.conv(functional.relu(self.norm(x), inplace=True))


@block(RELU)
def relu_method(self, x):
    y = self.norm(x)
    return self.pool(y.relu())


@block(RELU)
def branches_and_side_effects(self, x, scale=2, *, shift=None):
    self.calls = getattr(self, "calls", 0) + 1
    if self.training and isinstance(x, torch.Tensor):
        x = x * scale * self.calls
    y = self.norm(x)
    z = torch.relu(y)
    return z if shift is None else z + shift


@block(ADD)
def sum_in_the_call(self, x):
    return functional.relu(self.norm(self.conv(x)) + self.shortcut(x))


@block(ADD)
def residual_first(self, x):
    y = x + self.norm(self.conv(x))
    return self.relu(y)


@block(ADD)
def optional_layers(self, x):
    y = self.conv(x)
    y = self.norm(y)
    y = self.identity(y)
    if self.absent is not None:
        y = self.absent(y)
    if self.shortcut is not None:
        x = self.shortcut(x)
    y += x
    y = self.relu(y)
    return y + 1


@block(ADD)
def broadcast_residual(self, x):
    shift = x.mean((2, 3), keepdim=True)
    return self.relu(self.norm(x) + shift)


@block(None)
def read_again(self, x):
    y = self.norm(x)
    z = functional.relu(y)
    return y + z


@block(None)
def read_twice_at_once(self, x):
    y = self.norm(x)
    return torch.mul(functional.relu(y), y)


@block(None)
def read_in_the_next_iteration(self, x):
    y = x
    for _ in range(2):
        x = x + y
        y = self.norm(x)
        x = functional.relu(y)
    return x


@block(None)
def read_by_an_inner_function(self, x):
    def peek():
        return y

    y = self.norm(x)
    y = torch.add(functional.relu(y), peek())
    return y


@block(None)
def stored_on_the_module(self, x):
    y = self.norm(x)
    self.features = y
    return functional.relu(y) + self.features


@block(None)
def input_changed_before_the_relu(self, x):
    x = x.clone()
    with torch.no_grad():
        y = self.norm(x)
        x = self.relu(x)
        y = functional.relu(y + x)
    return x + y


@block(None)
def statistics_read_before_the_relu(self, x):
    y = self.norm(self.conv(x))
    mean = 1 * self.norm.running_mean[0]
    return torch.add(self.relu(y), mean)


@block(None)
def early_return(self, x):
    y = self.norm(x)
    if self.training:
        return x * 2
    return self.relu(y)


@block(None)
def added_into_the_residual(self, x):
    y = x.clone()
    alias = y
    y += self.norm(x)
    return functional.relu(y) + alias


@block(None)
def another_activation(self, x):
    return functional.relu6(self.norm(x))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def with_fused_twin(model):
    return randomized(model), convert(copy.deepcopy(model), fuse=True, verbose=False)


def step(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    grad = torch.linspace(-1, 2, y.numel()).view(y.shape)
    return y, torch.autograd.grad(y, [x, *model.parameters()], grad, allow_unused=True), model.state_dict()


def assert_alike(fused, model, shape=(4, 3, 4, 4)):
    for training in (True, True, False):
        x = torch.randn(shape)
        assert_close(step(fused.train(training), x), step(model.train(training), x), atol=2e-4, rtol=1e-4)


def patterns_that_run(model, x):
    seen = {}

    def note(name):
        return lambda _, args, kwargs: seen.update(
            {name: RELU if kwargs["residual"] is None else ADD} if kwargs.get("relu") else {}
        )

    norms = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.BatchNorm2d)]
    hooks = [layer.register_forward_pre_hook(note(name), with_kwargs=True) for name, layer in norms]
    model(x)
    for hook in hooks:
        hook.remove()
    return seen


@pytest.mark.parametrize("name", BLOCKS)
def test_each_way_of_writing_a_block(name):
    block_class, expected = BLOCKS[name]
    model, fused = with_fused_twin(block_class())
    assert fusion_report(fused).fused.get("norm") == expected
    assert_alike(fused, model)
    # Only the running model can tell that a residual has another shape.
    ran = None if name == "broadcast_residual" else expected
    assert patterns_that_run(fused, torch.randn(4, 3, 4, 4)).get("norm") == ran


class TwoNorms(Block):
    def __init__(self):
        super().__init__()
        self.other = nn.BatchNorm2d(3)

    def forward(self, x):
        y = self.norm(self.conv(x))
        z = self.other(self.shortcut(x))
        return self.relu(y + z)


def test_one_of_two_added_norms_is_fused():
    model, fused = with_fused_twin(TwoNorms())
    assert_alike(fused, model)
    assert fusion_report(fused).fused == patterns_that_run(fused, torch.randn(4, 3, 4, 4)) == {"norm": ADD}


def test_a_norm_that_the_shortcut_also_holds_keeps_its_turn():
    model = BLOCKS["sum_in_the_call"][0]()
    model.shortcut = nn.Sequential(model.norm)
    model, fused = with_fused_twin(model)
    assert not fusion_report(fused).fused
    assert_alike(fused, model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "relu", nn.Tanh()),
        lambda model: setattr(model, "norm", nn.GroupNorm(1, 3)),
        lambda model: setattr(model, "identity", nn.SiLU()),
        lambda model: setattr(model, "absent", nn.SiLU()),
        lambda model: setattr(model.relu, "forward", torch.tanh),
        lambda model: model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].sin()),
        lambda model: model.norm.register_forward_hook(lambda _, inputs, y: -y),
        lambda model: model.relu.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
        lambda model: model.relu.register_forward_hook(lambda _, inputs, y: y + 1),
    ],
)
def test_layers_may_be_replaced_and_hooked_afterwards(change):
    model, fused = with_fused_twin(BLOCKS["optional_layers"][0]())
    change(model)
    change(fused)
    assert_alike(fused, model)


class Residual(Block):
    def forward(self, x):
        return self.relu(self.norm(self.conv(x)) + x)


def network():
    stem = [nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *stem, nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 3, 1), Residual(), nn.BatchNorm2d(3)
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize(
    "tool",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model[:2],
        lambda model: convert(model, fuse=True, verbose=False),
        revert,
        nn.SyncBatchNorm.convert_sync_batchnorm,
        fx.symbolic_trace,
        torch.jit.script,
    ],
    ids=["deepcopy", "pickle", "slice", "again", "revert", "sync", "fx", "script"],
)
def test_a_fused_model_goes_through_tools_as_the_stock_one_does(tool):
    model, fused = with_fused_twin(network())
    assert_alike(tool(fused), tool(model))


def test_a_copy_is_still_fused():
    fused = with_fused_twin(network())[1]
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert patterns_that_run(twin, torch.randn(4, 3, 4, 4)) == {"1": RELU, "4": RELU, "7.norm": ADD}


def test_a_fused_model_compiles_to_one_graph_and_exports():
    model, fused = with_fused_twin(network())
    x = torch.randn(4, 3, 4, 4)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_close(step(compiled, x)[:2], step(model, x)[:2], atol=2e-4, rtol=1e-4)
    assert_close(torch.export.export(fused.eval(), (x,)).module()(x), model.eval()(x))


def test_a_gradient_penalty_through_a_checkpoint_and_without():
    def penalty(model, run):
        (gradient,) = torch.autograd.grad(run(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().mean(), [*model.parameters()], allow_unused=True)

    model, fused = with_fused_twin(network())
    x = torch.randn(4, 3, 4, 4, requires_grad=True)
    for run in (fused, lambda x: checkpoint(fused, x, use_reentrant=False)):
        assert_close(penalty(fused, run), penalty(model, model), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("following", [nn.Conv2d(3, 3, 1), nn.MaxPool2d(2)], ids=str)
def test_the_next_layer_does_not_keep_the_output_and_gets_the_same_bits(following, layout):
    unfused = convert(randomized(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), copy.deepcopy(following))))
    fused, inputs = convert(copy.deepcopy(unfused), fuse=True, verbose=False), []
    x = layout(torch.randn(4, 3, 4, 4))
    assert_identical(step(fused, x), step(unfused, x))

    outputs = []
    for model in (unfused, fused):
        model[2].register_forward_pre_hook(
            lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
        )
        outputs.append(model(x))
    gc.collect()
    assert [storage() is not None for storage in inputs] == [True, False]


def test_it_says_what_it_fused_and_what_it_left(capsys):
    convert(network(), fuse=True)
    assert capsys.readouterr().err.splitlines() == [
        "Fused 3 of 4 batch norms.",
        "  norm + ReLU: 1, 4",
        "  norm + add + ReLU: 7.norm",
        "Not fused:",
        "  its output is not seen to go to a ReLU and nowhere else: 8",
    ]


def test_source_that_has_changed_since_the_import_is_not_used(tmp_path):
    source = "class Net(Block):\n    def forward(self, x):\n        return self.relu(self.norm(x)) + 1\n"
    file = tmp_path / "net.py"
    file.write_text(f"from {__name__} import Block\n{source}")
    spec = importlib.util.spec_from_file_location("net", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(file.read_text().replace("+ 1", "+ 2"))
    model, fused = with_fused_twin(module.Net())
    assert "has changed since it was imported" in fusion_report(fused).left["norm"]
    assert_alike(fused, model)


def test_a_class_from_a_notebook_cell(monkeypatch):
    cell = "import torch\nclass Net(Block):\n def forward(self, x):\n  return torch.relu(self.norm(x))\n"
    monkeypatch.setitem(
        linecache.cache, "<cell>", (len(cell), None, cell.splitlines(keepends=True), "<cell>")
    )
    names = {"Block": Block}
    for statement in ast.parse(cell).body:  # as IPython runs it
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), names)
    assert fusion_report(with_fused_twin(names["Net"]())[1]).fused == {"norm": RELU}


def test_torchvisions_resnet():
    torchvision = pytest.importorskip("torchvision")
    model = torchvision.models.resnet18()
    fused, x = convert(copy.deepcopy(model), fuse=True, verbose=False), torch.randn(4, 3, 64, 64)
    assert list(fused.state_dict()) == list(model.state_dict())
    assert_close(fused(x), model(x), atol=1e-4, rtol=1e-4)
    report = fusion_report(fused)
    assert list(report.left) == [f"layer{stage}.0.downsample.1" for stage in (2, 3, 4)]
    assert patterns_that_run(fused, x) == report.fused
