"""A graph's plain loops compute what JAX does, in C and in JavaScript."""

import ctypes
import json
import shutil
import subprocess
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graph_cases import CASES, assert_as_in_jax, draw, graph_of
from hypothesis import given
from hypothesis import strategies as st

from kacflow.graphs.loops import C, JavaScript, write_loops
from kacflow.graphs.loops.arrays import Buffer, reshaped, transposed, whole
from kacflow.graphs.lowering import lower

STRICT = "-std=c99 -pedantic -Wall -Werror -Wno-unused -shared -fPIC"


def in_c(graphs, draws, folder):
    """Return the results of each graph for each draw. All share one file, and a dirty workspace."""
    names = [f"f_{'x' * k}" for k in range(len(graphs))]
    programs = [write_loops(graph, C(), name) for graph, name in zip(graphs, names, strict=True)]
    source = "".join(program.source for program in programs)
    for graph, name in zip(graphs, names, strict=True):
        pointers = ",".join(f"p[{k}]" for k in range(2 + len(graph.arguments) + len(graph.results)))
        source += f"void call_{name}(double **p) {{ {name}({pointers}); }}\n"
    (folder / "a.c").write_text(source)
    subprocess.run(["cc", *STRICT.split(), "a.c", "-o", "a.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "a.so"))

    def call(graph, program, name, arguments):
        results = [np.full(node.size, np.nan) for node in graph.results.values()]
        work = np.full(program.workspace + 8, -7.0)
        given = [np.array(arguments[key], float).ravel() for key in graph.arguments]
        arrays = [program.constants, work, *given, *results]
        library[f"call_{name}"]((ctypes.c_void_p * len(arrays))(*(a.ctypes.data for a in arrays)))
        assert (work[program.workspace :] == -7).all()
        return results

    return [[call(*each, d) for d in draws] for each in zip(graphs, programs, names, strict=True)]


def in_javascript(graphs, draws, folder):
    source = "const all = [];\n"
    for graph in graphs:
        program = write_loops(graph, JavaScript(), "f")
        given = [[np.ravel(each[key]).tolist() for key in graph.arguments] for each in draws]
        source += f"""{{ {program.source} const run = f({json.dumps(program.constants.tolist())});
            all.push({json.dumps(given)}.map(x => run(x).map(y => Array.from(y, String)))); }}"""
    (folder / "a.js").write_text(source + "console.log(JSON.stringify(all));")
    done = subprocess.run(["node", "a.js"], cwd=folder, check=True, stdout=subprocess.PIPE)
    return [[[np.array(y, float) for y in ys] for ys in each] for each in json.loads(done.stdout)]


@pytest.fixture(params=[("cc", in_c), ("node", in_javascript)], ids=["C", "JavaScript"])
def run(request, tmp_path):
    program, function = request.param
    if not shutil.which(program):
        pytest.skip(f"needs {program}")

    def named(graph, arrays):
        pairs = zip(graph.results.items(), arrays, strict=True)
        return {name: y.reshape(node.shape).astype(node.dtype) for (name, node), y in pairs}

    def run(graphs, draws):
        found = zip(graphs, function(graphs, draws, tmp_path), strict=True)
        return [[named(graph, arrays) for arrays in each] for graph, each in found]

    return run


def test_loops_give_what_jax_does(run):
    draws = list(map(draw, range(6)))
    for case, results in zip(CASES, run(list(map(graph_of, CASES)), draws), strict=True):
        for arguments, found in zip(draws, results, strict=True):
            assert_as_in_jax(case, arguments, found)


def lowered(function, *shape):
    with jax.enable_x64(True):
        return lower(lambda a: {"y": function(a["x"])}, {"x": jax.ShapeDtypeStruct(shape, float)})


@pytest.mark.parametrize("rows", [1, 40, 43])
def test_a_large_product_is_right_in_its_blocks_and_at_its_edges(run, rows):
    x, table = (np.random.default_rng(0).normal(size=size) for size in [(rows, 450), (450, 258)])
    ((found,),) = run([lowered(lambda x: jnp.tanh(x) @ table, rows, 450)], [{"x": x}])
    np.testing.assert_allclose(found["y"], np.tanh(x) @ table, atol=1e-12)


def test_a_long_chain_reuses_its_memory_and_its_functions():
    table = np.random.default_rng(0).normal(size=(50, 50))

    def chain(x):
        for _ in range(30):
            x = jnp.tanh(2 * x.T[::-1] + 1) @ table
        return x

    program = write_loops(lowered(chain, 50, 50), JavaScript(), "f")
    assert program.workspace <= 3 * table.size
    assert program.source.count("function f_") < 10
    assert len(program.constants) == table.size
    assert 1 < program.operations / (30 * 50**3) < 5


@pytest.mark.parametrize("dialect", [C(), JavaScript()])
def test_no_text_enters_the_source(dialect):
    graph = lowered(jnp.sin, 3)
    graph = replace(graph, results={"</script>": graph.results["y"]})
    assert "script" not in write_loops(graph, dialect, "f").source
    with pytest.raises(ValueError, match="cannot name"):
        write_loops(graph, dialect, "f();")


@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4), st.randoms())
def test_a_view_is_reshaped_without_a_copy_wherever_numpys_is(lengths, random):
    memory = np.arange(np.prod(lengths, dtype=int))
    axes = random.sample(range(len(lengths)), len(lengths))
    shape = random.sample([*lengths[2:], int(np.prod(lengths[:2])), 1], len(lengths[2:]) + 2)
    expected = memory.reshape(lengths).transpose(axes).reshape(shape)
    view = transposed(whole(Buffer("work", memory.size), tuple(lengths)), axes)
    found = reshaped(view, tuple(shape))
    assert (found is not None) == np.shares_memory(expected, memory)
    if found:
        np.testing.assert_equal(np.tensordot(found.strides, np.indices(shape), 1), expected)
