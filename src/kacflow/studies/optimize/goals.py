"""Reading objectives and constraints, in the problem's own language."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.backward import reflected
from kacflow.problem.language.expressions import Scope
from kacflow.problem.language.functions import REDUCTIONS
from kacflow.problem.language.symbolic import (
    ZERO,
    Delta,
    Reduction,
    format_expr,
    names_in,
    quantities,
    symbol,
)
from kacflow.problem.language.syntax import Node, Source, parse_equation, parse_expression
from kacflow.problem.language.tensors import Value
from kacflow.problem.language.translator import Translator
from kacflow.problem.language.walker import as_number
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.problem import Problem
from kacflow.studies.optimize.over_time import AtTime, Peak, TimeIntegral, TimeReduction, at_time

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "=="}


@dataclass(frozen=True)
class Goal:
    """An objective or a constraint.

    Attributes:
        text: The user's words for `value`.
        relation: "minimize", "maximize", or the comparison of `value` with `limit`.
        value: One number, from readings and input numbers.
        limit: A constraint's.
        through_time: `value` at every time, if the user named no time. Otherwise None.
    """

    text: str
    relation: str
    value: Expr
    limit: float = 0.0
    through_time: Expr | None = None

    @property
    def is_objective(self) -> bool:
        """Whether it is to be minimised or maximised."""
        return self.relation not in _MIRRORED

    @property
    def sign(self) -> int:
        """1 if a smaller value is better, and else -1."""
        return -1 if self.relation in ("maximize", ">", ">=") else 1

    @property
    def excess(self) -> Expr:
        """What is to be small: for an inequality, zero or less."""
        return self.sign * (self.value - as_number(self.limit))

    def __str__(self) -> str:
        if self.is_objective:
            return f"{self.relation} {self.text}"
        return f"{self.text} {self.relation} {self.limit:.12g}"


@dataclass(eq=False)
class Readings:
    """The results that the goals need of the model, each one number at each time.

    Attributes:
        problem: The problem as the user stated it.
        sources: By a reading's name, the model's result and the index of its point, if it has one.
        added: The outputs that the problem lacks, such as `maximum(T)`.
        points: In many dimensions, where the results are read.
    """

    problem: Problem
    sources: dict[str, tuple[str, int | None]] = field(default_factory=dict)
    added: dict[str, Expr] = field(default_factory=dict)
    points: list[tuple[float, ...]] = field(default_factory=list)

    def __post_init__(self) -> None:
        domain = self.problem.domain
        self.outputs: dict[str, Expr] = reflected(self.problem.outputs, domain)
        self.numbers = {n: o for n, o in self.outputs.items() if not varies_in_space(o, domain)}
        self.sources |= {name: (name, None) for name in self.numbers}

    @property
    def scope(self) -> Scope:
        """What names mean. An output that is one number is a symbol."""
        problem, scope = self.problem, self.problem.scope
        if problem.domain.is_hypercube:
            numbers = {
                name: value
                for name, value in scope.names.items()
                if isinstance(value, Expr) and names_in(value) <= {"t", *problem.random}
            }
            return Scope((), numbers)
        names = {**scope.names, **self.outputs, **{name: symbol(name) for name in self.numbers}}
        return replace(scope, names=names, allows_reductions=True)

    def of_quantity(self, quantity: Expr) -> Expr:
        """Return the symbol of a reduction over space or of a history, which may be a new one."""
        whole = quantity.xreplace({symbol(name): each for name, each in self.numbers.items()})
        for name, known in (self.numbers | self.added).items():
            if whole in (known, -known):
                return symbol(name) if whole == known else -symbol(name)
        name = f"{format_expr(quantity)}{'' if isinstance(quantity, Reduction) else '(t)'}"
        while name in self.sources:  # two may print alike
            name += " "
        self.added[name], self.sources[name] = whole, (name, None)
        return symbol(name)

    def at_point(self, result: str, point: tuple[float, ...]) -> Expr:
        """Return the symbol of a field or an output at a point in many dimensions."""
        if point not in self.points:
            self.points.append(point)
            for each in self.problem.result_names:
                self.sources[self._name_at(each, point)] = each, len(self.points) - 1
        return symbol(self._name_at(result, point))

    def _name_at(self, result: str, point: tuple[float, ...]) -> str:
        index = self.points.index(point)
        return f"{result} at point {index + 1}" if index else result

    @property
    def shown(self) -> list[str]:
        """The readings that are the problem's own, for which it states errors."""
        return [name for name in self.sources if name not in self.added]


def read_goals(
    readings: Readings, minimize: Sequence[str], maximize: Sequence[str], subject_to: Sequence[str]
) -> list[Goal]:
    """Return the objectives and then the constraints, and note in `readings` what they need.

    Raises:
        InputError: If there are not one or two objectives, or a text is not valid.
    """
    if not 1 <= (count := len(minimize) + len(maximize)) <= 2:
        raise InputError(
            f"There are {count} objectives, and a front has two. Make the others constraints."
            if count
            else "Give an objective, with --minimize EXPR or --maximize EXPR."
        )
    goals, scope = [], readings.scope
    for relation, texts in (("minimize", minimize), ("maximize", maximize)):
        for text in texts:
            reader = _GoalReader(scope, Source(text, f"--{relation}"), readings=readings)
            goals.append(reader.objective(relation))
    for text in subject_to:
        goals += _GoalReader(scope, Source(text, "--subject-to"), readings=readings).constraints()
    return goals


@dataclass(frozen=True)
class _GoalReader(Translator):
    """Adds reductions over time to the language of outputs."""

    readings: Readings = field(kw_only=True)

    def objective(self, relation: str) -> Goal:
        node = parse_expression(self.source)
        if node.kind == "compare":
            raise self.error(node, "this is a constraint. Give it with --subject-to.")
        return self._goal(node, self._words(node), relation, self._in_readings(node))

    def constraints(self) -> Iterator[Goal]:
        try:
            tree = parse_expression(self.source)
        except InputError as fault:
            try:  # one "=" is an equality too
                tree = Node("compare", ("==",), parse_equation(self.source), 0, 0)
            except InputError:
                raise fault from None
        for node in tree.children if tree.kind == "and" else [tree]:
            if node.kind != "compare" or "!=" in node.labels:
                raise self.error(node, "a constraint is a comparison by <=, >= or ==.")
            for relation, sides in zip(node.labels, pairwise(node.children), strict=True):
                yield self._constraint(relation, *sides)

    def _constraint(self, relation: str, first: Node, second: Node) -> Goal:
        left, right = map(self._in_readings, (first, second))
        if right.is_Number:
            return self._goal(first, self._words(first), relation, left, right)
        if left.is_Number:
            return self._goal(second, self._words(second), _MIRRORED[relation], right, left)
        subtracted = f"({self._words(second)})" if second.kind == "sum" else self._words(second)
        return self._goal(first, f"{self._words(first)} - {subtracted}", relation, left - right)

    def _goal(self, node: Node, text: str, relation: str, value: Expr, limit: Expr = ZERO) -> Goal:
        if value.is_Number:
            raise self.error(node, "this is a constant, which no input changes.")
        domain = self.readings.problem.domain
        end = as_number(domain.clock(domain.time.high))
        timed = at_time(value, set(self.readings.sources), end)
        is_untimed = not (domain.steady or value.has(TimeReduction) or timed == value)
        return Goal(text, relation, timed, float(limit), value if is_untimed else None)

    def _words(self, node: Node) -> str:
        return " ".join(self.source.text[node.start : node.end].split())

    def _in_readings(self, node: Node, value: Expr | None = None) -> Expr:
        """Return what must be one number at each time, with a symbol for each reading."""
        value = self.scalar(node) if value is None else value
        if self._varies(value):
            words, spelling = self._words(node), self.scope.spelling
            point = ", ".join(f"{spelling.name_of(axis)}=..." for axis in self.scope.axes)
            raise self.error(
                node,
                f"this varies from place to place, and one number is needed. Write maximum({words})"
                f", mean({words}) or at({words}, {point}).",
            )
        if value.has(Delta):
            raise self.error(node, "delta can be used only in an equation or a condition.")
        return value.xreplace({q: self.readings.of_quantity(q) for q in _sorted_quantities(value)})

    def _varies(self, value: Expr) -> bool:
        domain = self.readings.problem.domain
        return not domain.is_hypercube and varies_in_space(value, domain)

    def _name(self, node: Node) -> Value:
        problem, (name,) = self.readings.problem, node.labels
        if problem.domain.is_hypercube and name in problem.result_names:
            middle = sum(problem.domain.side) / 2
            raise self.error(
                node, f"this depends on x. Name a point, as in at({name}, x={middle:g})."
            )
        return super()._name(node)

    def derivative(self, node: Node, value: Expr, axes: Sequence[str]) -> Expr:
        changing = {*self.readings.sources, *self.readings.problem.time_inputs}
        if "t" in axes and names_in(value) & changing:
            raise self.error(
                node,
                "a rate cannot be taken here. Write what the equation gives for it, or a "
                "difference such as at(e, t=2) - at(e, t=1).",
            )
        return super().derivative(node, value, axes)

    def _call(self, node: Node) -> Value:
        (name,) = node.labels
        if name in self.scope.names or name not in REDUCTIONS:
            if name in (*self.readings.numbers, *self.readings.problem.time_inputs):
                raise self.error(node, f"for its value at a time, write at({name}, t=...).")
            return super()._call(node)
        return self._at(node) if name == "at" else self._reduction(node, name)

    def _at(self, node: Node) -> Value:
        first, *rest = node.children
        timed = [each for each in rest if each.kind == "keyword" and each.labels == ("t",)][:1]
        place = replace(node, children=(first, *(each for each in rest if each not in timed)))
        if len(place.children) > 1 and self.readings.problem.domain.is_hypercube:
            value = self._at_point(place)
        else:
            is_placed = len(place.children) > 1 or not timed
            value = super()._call(place) if is_placed else self.visit(first)
        if not timed:
            return value
        span, time = self._span(node), self.scalar(timed[0].children[0])
        if not (time.is_Number and span[0] <= time <= span[1]):
            raise self.error(timed[0], f"t must be a constant from {span[0]:g} to {span[1]:g}.")
        return AtTime(self._operand(first, value), time)

    def _at_point(self, node: Node) -> Expr:
        problem, (first, where, *others) = self.readings.problem, node.children
        count, (low, high) = len(problem.domain.axes), problem.domain.side
        if first.kind != "name" or first.labels[0] not in problem.result_names:
            raise self.error(first, f"at takes one of {', '.join(problem.result_names)} here.")
        is_named = where.kind == "keyword" and where.labels == ("x",) and not others
        given = where.children[0] if is_named else where
        parts = given.children if given.kind == "vector" else [given] * count
        point = list(map(self.scalar, parts)) if is_named else []
        if len(point) != count or not all(x.is_Number and low <= x <= high for x in point):
            raise self.error(
                where, f"x must be a constant from {low:g} to {high:g}, or a list of {count}."
            )
        return self.readings.at_point(first.labels[0], tuple(map(float, point)))

    def _reduction(self, node: Node, name: str) -> Value:
        """Reduce over time if the last argument is t, or if nothing else is left to reduce."""
        (first, *rest), domain = node.children, self.readings.problem.domain
        names_time = bool(rest) and rest[-1].kind == "name" and rest[-1].labels == ("t",)
        in_space = replace(node, children=node.children[:-1]) if names_time else node
        value = self.visit(first) if len(in_space.children) == 1 else None
        if not isinstance(value, Expr) or self._varies(value):
            value = super()._call(in_space)
            if not names_time:
                return value
        elif not names_time and (domain.steady or not names_in(value) & self._changing):
            return super()._call(node)
        (start, end), operand = self._span(node), self._operand(first, value)
        if name in ("maximum", "minimum"):
            return Peak(operand) if name == "maximum" else -Peak(-operand)
        return TimeIntegral(operand) / (as_number(end - start) if name == "mean" else 1)

    @property
    def _changing(self) -> set[str]:
        return {"t", *self.readings.sources}

    def _operand(self, node: Node, value: Value) -> Expr:
        if isinstance(value, tuple):
            raise self.error(
                node, "this is a vector, and a scalar is needed. Use norm or an index."
            )
        return self._in_readings(node, value)

    def _span(self, node: Node) -> tuple[float, float]:
        domain = self.readings.problem.domain
        if domain.steady:
            raise self.error(node, "the problem is steady, so it has no t.")
        return domain.time.low, domain.time.high


def _sorted_quantities(value: Expr) -> list[Expr]:
    return sorted(quantities(value), key=sympy.default_sort_key)
