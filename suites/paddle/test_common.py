from trainmatrix_kit.checks import *
