"""What differs between C99 and JavaScript. Neither is given any text but the function's name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kacflow.graphs.loops.arrays import Buffer

# Functions of `a` and `b`. The first two spread a NaN, and the last passes over one.
_HELPERS = {"larger": "a>b||a!=a?a:b", "smaller": "a<b||a!=a?a:b", "skip": "b>a?b:a"}


class Kernel(NamedTuple):
    """The body of a function of the pointers `p0`, `p1` and so on. It writes through `p0`."""

    body: str
    pointers: int


@dataclass(frozen=True)
class Layout:
    """A function's name and its memory, in doubles."""

    name: str
    arguments: list[Buffer]
    results: list[Buffer]
    constants: int
    workspace: int


class Dialect(Protocol):
    """The spellings of one language."""

    real: str  # what declares a number
    index: str  # what declares a counter
    element: str  # a form that takes a pointer and an index
    whole: str  # a form that makes an index of a number

    def pointer(self, layout: Layout, buffer: Buffer, start: int) -> str:
        """Return a pointer to an element of a buffer."""

    def function(self, layout: Layout, kernels: Sequence[Kernel], body: str) -> str:
        """Return the whole source. The body calls the kernels as `NAME_0`, `NAME_1` and so on."""


class C:
    """C99 that needs only math.h, and changes nothing but its results and the workspace.

    It defines `static void NAME(const double *constants, double *work, const double *ARGUMENT...,
    double *RESULT...)`, whose arrays must not overlap. Several may share one file.
    """

    real, index, element, whole = "double", "long", "({})[{}]", "(long)({})"

    def pointer(self, layout: Layout, buffer: Buffer, start: int) -> str:
        """Return a pointer to an element of a buffer."""
        if buffer.region == "given":
            return f"a{buffer.offset}+{start}"
        return f"{buffer.region}+{buffer.offset + start}"

    def function(self, layout: Layout, kernels: Sequence[Kernel], body: str) -> str:
        """Return the whole source."""
        name = layout.name
        lines = ["#ifndef KACFLOW_LOOPS", "#define KACFLOW_LOOPS", "#include <math.h>"]
        for helper, form in _HELPERS.items():
            lines.append(f"static inline double {helper}(double a,double b){{return {form};}}")
        lines.append("#endif")
        for k, kernel in enumerate(kernels):
            read = "".join(f",const double*p{n}" for n in range(1, kernel.pointers))
            lines.append(f"static void {name}_{k}(double*p0{read}){{{kernel.body}}}")
        given = [f",const double*a{buffer.offset}" for buffer in layout.arguments]
        given += [f",double*a{buffer.offset}" for buffer in layout.results]
        lines.append(f"static void {name}(const double*constants,double*work{''.join(given)}){{")
        return "\n".join([*lines, body, "}", ""])


class JavaScript:
    """`function NAME(constants)`, which returns a function from a list of arrays to another.

    The results are views of its own memory, and last until it is next called.
    """

    real, index, element, whole = "let", "let", "m[{}+{}]", "({}|0)"

    def pointer(self, layout: Layout, buffer: Buffer, start: int) -> str:
        """Return an element's place in the one array that holds everything."""
        bases = {
            "constants": 0,
            "work": layout.constants,
            "given": layout.constants + layout.workspace,
        }
        return str(bases[buffer.region] + buffer.offset + start)

    def function(self, layout: Layout, kernels: Sequence[Kernel], body: str) -> str:
        """Return the whole source."""
        name, given = layout.name, [*layout.arguments, *layout.results]
        size = layout.constants + layout.workspace + sum(buffer.size for buffer in given)

        def views(buffers: list[Buffer]) -> str:
            ends = [
                f"{self.pointer(layout, b, 0)},{self.pointer(layout, b, b.size)}" for b in buffers
            ]
            return "[" + ",".join(f"m.subarray({each})" for each in ends) + "]"

        lines = [
            f"function {name}(constants){{",
            "const {floor,sqrt,exp,log,sin,cos,tanh,abs:fabs}=Math,INFINITY=Infinity,NAN=NaN;",
            "const pow=(a,b)=>a==1||a==-1&&fabs(b)==INFINITY?1:a**b;",  # where C's differs
            f"const m=new Float64Array({size});m.set(constants);",
            f"const takes={views(layout.arguments)},gives={views(layout.results)};",
            *(f"function {helper}(a,b){{return {form};}}" for helper, form in _HELPERS.items()),
        ]
        for k, kernel in enumerate(kernels):
            pointers = ",".join(f"p{n}" for n in range(kernel.pointers))
            lines.append(f"function {name}_{k}({pointers}){{{kernel.body}}}")
        lines.append("return given=>{takes.forEach((each,k)=>each.set(given[k]));")
        return "\n".join([*lines, body, "return gives;};}", ""])
