from . import theory as theory
from .api import check as check
from .api import measure as measure
from .api import run as run
from .api import sde as sde
from .errors import InputError as InputError
from .nn.layer import NoiseLayer as NoiseLayer
from .nn.replacement import advance_noise as advance_noise
from .nn.replacement import replace_dropout as replace_dropout
from .nn.replacement import restore_dropout as restore_dropout
from .report.comparison import compare as compare
from .report.figures.gallery import plot as plot
from .report.figures.variable import plot_variable as plot_variable
from .report.notebook import open_results as open_results
from .report.table import table as table
from .results.summary import summary as summary
from .runner.trained import trained_module as trained_module
from .scenario import Scenario as Scenario
from .scenario import load as load

__version__: str
