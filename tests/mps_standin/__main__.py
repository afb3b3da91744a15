from ..standin import run_arguments
from . import install

install()
run_arguments()
