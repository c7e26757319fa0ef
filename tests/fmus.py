"""Driving an FMU as an importer does, with FMPy."""

import itertools
from contextlib import contextmanager
from ctypes import byref

import fmpy
import numpy as np
from fmpy.fmi2 import (
    FMU2Slave,
    fmi2CallbackAllocateMemoryTYPE,
    fmi2CallbackFreeMemoryTYPE,
    fmi2CallbackFunctions,
    fmi2CallbackLoggerTYPE,
)
from fmpy.logging import addLoggerProxy

_COUNTER = itertools.count()


class Instance:
    """An instance whose variables are read and set by name. `log` has its messages."""

    def __init__(self, folder):
        description = fmpy.read_model_description(folder)
        self.variables = {each.name: each for each in description.modelVariables}
        self.outputs = [each.variable.name for each in description.outputs]
        self.log, self.time = [], 0.0
        self.fmu = FMU2Slave(
            guid=description.guid,
            unzipDirectory=str(folder),
            modelIdentifier=description.coSimulation.modelIdentifier,
            instanceName=f"instance{next(_COUNTER)}",
        )
        self._callbacks = fmi2CallbackFunctions(
            fmi2CallbackLoggerTYPE(lambda *given: self.log.append(given[-1].decode())),
            fmi2CallbackAllocateMemoryTYPE(fmpy.calloc),
            fmi2CallbackFreeMemoryTYPE(fmpy.free),
        )
        addLoggerProxy(byref(self._callbacks))
        self.fmu.instantiate(callbacks=self._callbacks)

    def __getitem__(self, name):
        get = self.fmu.getBoolean if name == "trusted" else self.fmu.getReal
        return get([self.variables[name].valueReference])[0]

    def set(self, **values):
        """Set each to a number, or an input to a list of its value and its derivatives."""
        for name, given in values.items():
            value, *rates = np.atleast_1d(given).tolist()
            reference = self.variables[name].valueReference
            self.fmu.setReal([reference], [value])
            orders = list(range(1, len(rates) + 1))
            self.fmu.setRealInputDerivatives([reference] * len(rates), orders, rates)

    def start(self, time=0.0, **values):
        self.fmu.setupExperiment(startTime=time)
        self.fmu.enterInitializationMode()
        self.set(**values)
        self.fmu.exitInitializationMode()
        self.time = time
        return self

    def step_to(self, time, **inputs):
        self.set(**inputs)
        self.fmu.doStep(self.time, time - self.time)
        self.time = time
        return {name: self[name] for name in self.outputs}

    def run(self, times, **inputs):
        """Return the outputs at `times[1:]`. Each input has a row for each step."""
        rows = [
            self.step_to(time, **{name: each[index] for name, each in inputs.items()})
            for index, time in enumerate(times[1:])
        ]
        return {name: np.array([row[name] for row in rows]) for name in self.outputs}


@contextmanager
def instance_of(folder):
    """Yield an instance of an unzipped FMU, and free it."""
    instance = Instance(folder)
    try:
        yield instance
    finally:
        instance.fmu.freeInstance()
