"""Writing a model that steps in time as an FMU: its functions as C, inside a thin FMI wrapper."""

from kacflow.graphs.fmi.compilers import check_tools
from kacflow.graphs.fmi.interface import CoSimulation, Stepper, Variable
from kacflow.graphs.fmi.package import write_fmu

__all__ = ["CoSimulation", "Stepper", "Variable", "check_tools", "write_fmu"]
