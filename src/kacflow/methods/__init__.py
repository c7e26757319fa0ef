"""Ways to train, one a file. Each says what it supports, and gives the loop its stage."""

from kacflow.methods.feynman_kac import FEYNMAN_KAC

METHODS = {method.name: method for method in (FEYNMAN_KAC,)}
