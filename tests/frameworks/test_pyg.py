"""oarlock.compat.pyg, against PyTorch Geometric itself."""

import copy
import pickle
import re

import pytest
import torch

import graph_transformer
import needs
from graph_race import pyg_layers
from oarlock.compat import pyg

needs.packages("torch_geometric")
THEIRS = pyg_layers()

SHARED = [
    {},
    {"heads": 1, "bias": False},
    {"concat": False},
    {"edge_dim": 4},
    {"edge_dim": 4, "dropout": 0.4},
    {"edge_dim": 4, "heads": 1, "out_channels": 3},
    {"in_channels": (6, 7), "edge_dim": 4},
    {"in_channels": (-1, -1), "edge_dim": -1},
]
ADDITIVE = [
    {"add_self_loops": False, "negative_slope": -0.5},
    {"residual": True, "concat": False, "in_channels": (6, 7)},
    *({"edge_dim": 4, "fill_value": x} for x in ("add", "max", "min", "mul", 0.5, torch.ones(4))),
]
LAYERS = [
    *(("TransformerConv", x) for x in [*SHARED, {"beta": True}, {"root_weight": False}]),
    *(("GATConv", x) for x in [*SHARED, *ADDITIVE]),
    *(("GATv2Conv", x) for x in [*SHARED, *ADDITIVE, {"share_weights": True}]),
]
NAMES = pyg.__all__


def make_layer(library, name, **options):
    torch.manual_seed(0)
    return getattr(library, name)(**{"in_channels": 6, "out_channels": 5, "heads": 3} | options)


def make_inputs(options, nodes=9, edges=60, dtype=torch.float64):
    """With repeated edges, self-loops, and a node that no edge reaches."""
    torch.manual_seed(1)
    x = torch.randn(nodes, 6, dtype=dtype)
    if isinstance(options.get("in_channels"), tuple):
        x = x, torch.randn(nodes + 2, 7, dtype=dtype)
    edge_attr = torch.randn(edges, 4, dtype=dtype) if "edge_dim" in options else None
    return x, torch.randint(nodes - 1, (2, edges)), edge_attr


def results_of(layer, x, edge_index, edge_attr, **options):
    """The outputs, and the gradients of a loss on all of them."""
    leaves = [*(x if isinstance(x, tuple) else [x]), edge_attr]
    leaves = [own.requires_grad_() for own in leaves if own is not None]
    torch.manual_seed(2)
    out = layer(x, edge_index, edge_attr, **options)
    outputs = [out[0], *out[1]] if isinstance(out, tuple) else [out]
    loss = sum(own.sin().sum() for own in outputs if own.is_floating_point())
    parameters = [
        x for _, x in sorted(layer.named_parameters()) if not torch.nn.parameter.is_lazy(x)
    ]
    return outputs, torch.autograd.grad(loss, leaves + parameters, materialize_grads=True)


@pytest.mark.parametrize("weights", [None, False, True])
@pytest.mark.parametrize(("name", "options"), LAYERS, ids=str)
def test_one_seed_gives_pygs_parameters_outputs_and_gradients(name, options, weights):
    ours, theirs = (make_layer(x, name, **options).double() for x in (pyg, THEIRS))
    inputs = make_inputs(options)
    if options.get("edge_dim") == -1:
        theirs(*inputs)
        ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert repr(ours) == repr(theirs)
    got, wanted = (results_of(x, *inputs, return_attention_weights=weights) for x in (ours, theirs))
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("name", NAMES)
def test_lazy_sizes_come_from_the_first_call(name):
    options = {"in_channels": (-1, -1), "edge_dim": -1}
    ours, theirs = (make_layer(x, name, **options) for x in (pyg, THEIRS))
    ours.load_state_dict(theirs.state_dict())
    inputs = make_inputs(options, dtype=torch.float32)
    out = ours(*inputs)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(out, theirs(*inputs))
    torch.testing.assert_close(out, pickle.loads(pickle.dumps(copy.deepcopy(ours)))(*inputs))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_lazy_layers_draw_as_pygs_do(name):
    options = {"in_channels": (-1, -1), "residual": True}
    inputs = make_inputs(options, dtype=torch.float32)
    got, wanted = (make_layer(x, name, **options)(*inputs) for x in (pyg, THEIRS))
    torch.testing.assert_close(got, wanted)


def test_a_reset_draws_the_layers_own_parameters_and_no_others():
    fill = torch.nn.Parameter(torch.ones(4))
    layer = make_layer(pyg, "GATv2Conv", in_channels=-1, edge_dim=4, fill_value=fill)
    layer.helper = torch.nn.ReLU()
    loaded = make_layer(pyg, "GATv2Conv", edge_dim=4, fill_value=fill).state_dict()
    layer.load_state_dict(loaded)
    layer.reset_parameters()
    assert fill.tolist() == [1, 1, 1, 1]
    assert not torch.equal(layer.lin_l.weight, loaded["lin_l.weight"])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("change", ["bias", "hook"])
def test_the_map_of_edges_need_not_be_linear(name, change):
    layers = [make_layer(x, name, edge_dim=4) for x in (pyg, THEIRS)]
    for layer in layers:
        torch.manual_seed(3)
        if change == "bias":
            layer.lin_edge = torch.nn.Linear(4, 15)
        else:
            layer.lin_edge.register_forward_hook(lambda _, __, out: out.tanh())
    inputs = make_inputs({"edge_dim": 4})
    torch.testing.assert_close(*(results_of(x.double(), *inputs) for x in layers))


class Model(torch.nn.Module):
    def __init__(self, library, name, **options):
        super().__init__()
        self.first = make_layer(library, name, **options)
        self.second = THEIRS.SAGEConv(15, 15)

    def forward(self, x, edge_index):
        x = self.first(x, edge_index).relu()
        return x + self.second(x, edge_index)


@pytest.mark.parametrize("name", NAMES)
def test_an_explainer_finds_what_it_finds_with_pygs_layer(name):
    from torch_geometric.explain import Explainer, GNNExplainer

    x, edge_index, _ = make_inputs({}, dtype=torch.float32)
    masks = [
        Explainer(
            Model(library, name),
            GNNExplainer(epochs=3),
            "model",
            {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"},
            edge_mask_type="object",
        )(x, edge_index, index=2).edge_mask
        for library in (pyg, THEIRS)
    ]
    torch.testing.assert_close(*masks)


@pytest.mark.parametrize("name", NAMES)
def test_to_hetero_makes_pygs_model(name):
    x, edge_index, _ = make_inputs({}, dtype=torch.float32)
    edges = {("a", "to", "b"): edge_index, ("b", "to", "b"): edge_index.flip(0)}
    edges["b", "to", "a"] = edge_index[:, :20]
    options = {} if name == "TransformerConv" else {"add_self_loops": False}
    got, wanted = (
        THEIRS.to_hetero(Model(library, name, **options), (["a", "b"], list(edges)))(
            {"a": x, "b": x.cos()}, edges
        )
        for library in (pyg, THEIRS)
    )
    torch.testing.assert_close(got, wanted)


def test_a_step_of_message_passing_cannot_be_changed_in_silence():
    with pytest.raises(TypeError, match="Own: overriding message is not supported"):
        type("Own", (pyg.GATConv,), {"message": lambda self, x_j: x_j})
    layer = make_layer(pyg, "GATConv")
    with pytest.raises(ValueError, match="GATConv: flow is 'target_to_source', but only"):
        layer.flow = "target_to_source"
    with pytest.raises(TypeError, match="GATConv: replacing explain_message is not"):
        layer.explain_message = print
    with pytest.raises(TypeError, match="GATConv: a hook on a step"):
        layer.register_message_forward_hook(print)


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_exports_for_any_graph(name):
    layer, free = make_layer(pyg, name).double(), torch.export.Dim.DYNAMIC
    program = torch.export.export(layer, make_inputs({})[:2], dynamic_shapes=({0: free}, {1: free}))
    other = make_inputs({}, 20, 33)[:2]
    torch.testing.assert_close(program.module()(*other), layer(*other))


def test_a_bad_index_is_not_given_the_place_of_another_edge():
    edge_index = torch.tensor([[0, 1, 2, 30], [0, 1, 3, 3]])
    with pytest.raises(ValueError, match=re.escape("GATConv: edge_index[0] has 30, but")):
        make_layer(pyg, "GATConv")(torch.ones(9, 6), edge_index, return_attention_weights=True)


@pytest.mark.parametrize("size", [None, (9, 12)])
def test_gat_takes_targets_without_features(size):
    ours, theirs = (make_layer(x, "GATConv").double() for x in (pyg, THEIRS))
    x, edge_index, _ = make_inputs({})
    got, wanted = (
        results_of(own, (x, None), edge_index, None, size=size) for own in (ours, theirs)
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("name", NAMES)
def test_graphs_as_users_hold_them(name):
    from torch_geometric import EdgeIndex

    ours, theirs = (make_layer(x, name, edge_dim=1).double() for x in (pyg, THEIRS))
    x, edge_index, edge_attr = make_inputs({"edge_dim": 1})
    wanted = theirs(x, edge_index, edge_attr[:, :1])
    for own in (edge_index.int(), edge_index.T.contiguous().T, EdgeIndex(edge_index)):
        torch.testing.assert_close(ours(x, own, edge_attr[:, 0]), wanted)
    empty = x, edge_index[:, :0], edge_attr[:0, :1]
    torch.testing.assert_close(ours(*empty), theirs(*empty))


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_compiles_to_one_graph_for_any_edges(name):
    torch.compiler.reset()
    layer = make_layer(pyg, name, edge_dim=4).double()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, (nodes, edges) in enumerate([(9, 60), (20, 33)]):
        inputs = make_inputs({"edge_dim": 4}, nodes, edges)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            torch.testing.assert_close(results_of(compiled, *inputs), results_of(layer, *inputs))
    layer.dropout = 0.5
    for weights in (None, True):
        assert (
            results_of(compiled, *inputs, return_attention_weights=weights)[0][0].isfinite().all()
        )


@pytest.mark.parametrize("name", NAMES)
def test_nothing_of_edges_by_heads_by_channels_is_saved(name):
    layer = make_layer(pyg, name, out_channels=64, edge_dim=4, dropout=0.1).double()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        layer(*make_inputs({"edge_dim": 4}, edges=5000))
    assert 5000 < max(sizes) < 5000 * 5


@pytest.mark.parametrize("name", NAMES)
def test_autocast_stays_near_float32(name):
    options = {"edge_dim": 4, "dropout": 0.1} | ({"beta": True} if "Trans" in name else {})
    layer = make_layer(pyg, name, **options)
    inputs = make_inputs(options, dtype=torch.float32)
    with torch.autocast("cpu"):
        (got,), _ = results_of(layer, *inputs)
    torch.testing.assert_close(got.float(), results_of(layer, *inputs)[0][0], atol=0.1, rtol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "options", [{"aggr": "max"}, {"flow": "target_to_source"}, {"node_dim": 0}, {"dropout": 2}]
)
def test_an_unsupported_argument_is_refused_by_name(name, options):
    with pytest.raises((TypeError, ValueError), match=f"{name}: .*{next(iter(options))} is"):
        make_layer(pyg, name, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": torch.tensor([[0, 9], [0, 9]])}, "edge_index[0, 1] is 9, but there are 9"),
        ({"edge_index": torch.tensor([[0, 1], [0, -1]])}, "edge_index[1, 1] is -1, but there are"),
        ({"edge_index": torch.zeros(3, 2).long()}, "edge_index is [3, 2], but must be [2, E]"),
        ({"edge_index": torch.zeros(2, 2)}, "edge_index is torch.float32, but must hold integers"),
        ({"edge_index": torch.eye(9).to_sparse_csr()}, "edge_index is torch.sparse_csr, but"),
        ({"x": torch.zeros(9, 5)}, "x is [9, 5], but must be [nodes, 6]"),
        ({"edge_attr": torch.zeros(3, 4)}, "edge_attr is [3, 4], but must be [2, edge_dim]"),
        ({"edge_attr": torch.zeros(2, 5)}, "edge_attr is [2, 5], but must have 4 columns"),
    ],
)
def test_bad_input_is_named(name, change, message):
    inputs = {
        "x": torch.ones(9, 6),
        "edge_index": torch.eye(2).long(),
        "edge_attr": torch.ones(2, 4),
    }
    with pytest.raises((TypeError, ValueError), match=re.escape(f"{name}: {message}")):
        make_layer(pyg, name, edge_dim=4)(**inputs | change)


def test_the_examples_loss_follows_pygs():
    graph = graph_transformer.make_graph(500)
    ours, theirs = (graph_transformer.train(graph, x, steps=15).losses for x in (pyg, THEIRS))
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert ours[-1] < 0.5 * ours[0]


def test_it_does_not_import_pyg(python):
    python("import sys, oarlock.compat.pyg; assert 'torch_geometric' not in sys.modules")


@pytest.mark.parametrize("loops", [False, True])
def test_gat_takes_the_number_of_targets_from_an_edge_index(loops):
    from torch_geometric import EdgeIndex

    edges, x = EdgeIndex([[0, 4, 2], [1, 0, 1]], sparse_size=(5, 3)), torch.randn(5, 6)
    layers = (make_layer(own, "GATConv", add_self_loops=loops) for own in (pyg, THEIRS))
    torch.testing.assert_close(*(layer((x, None), edges) for layer in layers))


def test_a_layer_stays_free_of_pyg_once_that_is_imported():
    list(make_layer(pyg, "GATConv").parameters())
    layer = make_layer(pyg, "GATConv")
    assert b"torch_geometric" not in pickle.dumps(layer)
    with pytest.raises(TypeError, match="GATConv: calling propagate is not supported"):
        layer.propagate(torch.zeros(2, 1), x=None)
