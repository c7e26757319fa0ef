"""How often an FMU's stated error holds under held inputs, against series solutions.

It trains a wall under a prescribed temperature, and a damped string under a force on its end, into
the given folder unless they are there. Each runs at both ends of its parameter's range.
"""

import argparse
from pathlib import Path

import fmpy
import numpy as np

import kacflow

WAVES = (np.arange(3000) + 0.5) * np.pi
DAMPING, LENGTH, STEPS = 0.3, 0.3, 300
PROBLEMS = {
    "wall": ("T_t = k*T_xx", "T = air", "dn(T) = 0", {"T": 0}, ("k", 0.1, 1), "air", "back"),
    "wave": (
        f"u_tt + {DAMPING}*u_t = c^2*u_xx",
        *("u = 0", "c^2*dn(u) = f", {"u": 0, "u_t": 0}, ("c", 0.8, 1.2), "f", "tip"),
    ),
}


def trained(folder, equation, left, right, initial, parameter, history, output):
    if folder.exists():
        return kacflow.load(folder)
    field, (name, low, high) = equation[0], parameter
    problem = kacflow.Problem(
        fields=[field],
        equations=[equation],
        domain={"x": [0, 1], "t": [0, 2]},
        parameters={
            name: {"random": "uniform", "low": low, "high": high},
            history: {"random": "gaussian", "of": ["t"], "mean": 0, "std": 1, "length": LENGTH},
        },
        boundary={"x_min": left, "x_max": right},
        initial=initial,
        outputs={output: f"at({field}, x=1)"},
    )
    (model := kacflow.train(problem, steps=300)).save(folder)
    return model


def exact(name, number, step, values):
    """Return the value at x = 1 after each step: the steady answer, and each jump's transient."""
    if name == "wall":
        steady, rates, sizes = 1, -number * WAVES**2, 2 * np.sin(WAVES) / WAVES
    else:
        frequencies = np.sqrt((number * WAVES) ** 2 - DAMPING**2 / 4)
        steady, rates = number**-2, 1j * frequencies - DAMPING / 2
        sizes = 2 / (number * WAVES) ** 2 * (1 - 0.5j * DAMPING / frequencies)
    modes, transients = 0, []
    for jump in np.diff(values, prepend=0):
        modes = (modes - jump * sizes) * np.exp(rates * step)
        transients.append(modes.sum().real)
    return steady * values + transients


def histories(times, rng):
    phases = np.outer(times, rng.normal(size=40) / LENGTH) + rng.uniform(0, 2 * np.pi, 40)
    smooth, index = np.cos(phases).sum(axis=1) / np.sqrt(20), np.arange(len(times))
    return {
        "like the family's": smooth,
        "with 10% of noise": smooth + 0.1 * rng.normal(size=len(times)),
        "a jump": 1.0 * (index >= len(times) // 3),
        "pulses": np.where(index % 10 < 3, 1.0, -1.0),
    }


def ratios(path, name, step, rng):
    """Yield each history's label, and true over stated errors, which are NaN if not trusted."""
    *_, (parameter, *ends), history, output = PROBLEMS[name]
    times = step * np.arange(min(STEPS, int(2 / step)) + 1)
    for number in ends:
        for label, values in histories(times, rng).items():
            found = fmpy.simulate_fmu(
                path,
                stop_time=times[-1],
                output_interval=step,
                start_values={parameter: number},
                input=np.rec.fromarrays([times, values], names=["time", history]),
                logger=lambda *message: None,
            )[1:]
            gaps = abs(found[output] - exact(name, number, step, values[:-1]))
            yield label, np.asarray(gaps / found[f"{output}_error"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, rng = parser.parse_args().folder, np.random.default_rng(0)
    print("| Problem | History | Trusted | The error holds | Stated over true, at the median |")
    for name, problem in PROBLEMS.items():
        kacflow.export(trained(folder / name, *problem), path := folder / f"{name}.fmu")
        found = {}
        for step in (1e-4, 1e-3, 1e-2, 4e-2):
            for label, each in ratios(path, name, step, rng):
                found.setdefault(label, []).extend(each)
        for label, each in found.items():
            stated = np.array(each)[np.isfinite(each)]
            print(
                f"| {name} | {label} | {len(stated) / len(each):.0%} | {np.mean(stated <= 1):.1%} "
                f"| {1 / np.median(stated[stated > 0]):.0f} |"
            )


if __name__ == "__main__":
    main()
