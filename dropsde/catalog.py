"""Every kind of every part that dropsde has. A new kind is one file and one entry here.

Entries are names and not imports, so that reading this file loads no library. `registry.py`
explains the fields of each record.
"""

from dropsde import registry
from dropsde.registry import (
    BASELINES,
    CRITERIA,
    DATA,
    FIGURES,
    MODELS,
    BaselineKind,
    CriterionKind,
    DataKind,
    FigureKind,
    ModelKind,
)

MODELS["student_teacher"] = ModelKind(
    settings="dropsde.models.student.settings:StudentTeacher",
    objective="dropsde.models.student.model:objective",
    kernels={
        "cpu": "dropsde.models.student.fused:FusedStudent",
        "cuda": "dropsde.models.student.fused:FusedTriton",
    },
    rate_experiment="dropsde.models.student.equalization:equalization_job",
    prediction="dropsde.models.student.prediction:StudentClosure",
    figures=("trajectories",),
)
MODELS["matrix_sensing"] = ModelKind(
    settings="dropsde.models.factorization.settings:MatrixSensing",
    objective="dropsde.models.factorization.sensing:objective",
    kernels={"cpu": "dropsde.models.factorization.fused:FusedSensing"},
    prediction="dropsde.models.factorization.prediction:EffectiveFlow",
    figures=("spectrum", "induced_regularizer", "learning_curves", "rmse_table"),
)
MODELS["matrix_completion"] = ModelKind(
    settings="dropsde.models.factorization.settings:MatrixCompletion",
    objective="dropsde.models.factorization.completion:objective",
    kernels={"cpu": "dropsde.models.factorization.fused:FusedCompletion"},
    prediction="dropsde.models.factorization.prediction:EffectiveFlow",
    figures=("spectrum", "induced_regularizer", "learning_curves", "rmse_table"),
)
MODELS["linear"] = ModelKind(
    settings="dropsde.models.network.settings:Linear",
    objective="dropsde.models.network.dense:objective",
    kernels={"cpu": "dropsde.models.network.fused:FusedDense"},
    figures=("capacity", "path_norm"),
)
MODELS["mlp"] = ModelKind(
    settings="dropsde.models.network.settings:MLP",
    objective="dropsde.models.network.dense:objective",
    kernels={"cpu": "dropsde.models.network.fused:FusedDense"},
    prediction="dropsde.models.network.prediction:CommitteeEquations",
    figures=("capacity", "path_norm", "keep_rate"),
)
MODELS["cnn"] = ModelKind(
    settings="dropsde.models.network.settings:CNN",
    objective="dropsde.models.network.convolutional:cnn",
    kernels={"cpu": "dropsde.models.network.fused:FusedCNN"},
    figures=("capacity", "path_norm"),
)
MODELS["alexnet"] = ModelKind(
    settings="dropsde.models.network.settings:AlexNet",
    objective="dropsde.models.network.convolutional:alexnet",
    figures=("capacity", "path_norm"),
)
MODELS["sparse_regression"] = ModelKind(
    settings="dropsde.models.sparse.settings:SparseRegression",
    objective="dropsde.models.sparse.model:objective",
    kernels={"cpu": "dropsde.models.sparse.fused:FusedSparse"},
    figures=("recovered_weights",),
)
MODELS["transformer"] = ModelKind(
    settings="dropsde.models.language.settings:Transformer",
    objective="dropsde.models.language.model:objective",
)
MODELS["custom"] = ModelKind(
    settings="dropsde.models.own.settings:Custom",
    objective="dropsde.models.own.custom:objective",
    figures=("capacity", "path_norm"),
)
MODELS["module"] = ModelKind(
    settings="dropsde.models.own.settings:Module", objective="dropsde.models.own.module:objective"
)

DATA["ratings"] = DataKind(
    settings="dropsde.scenario.data:Ratings",
    reader="dropsde.data.ratings:load_ratings",
    sample="dropsde.models.factorization.ratings:sample",
)
DATA["table"] = DataKind(
    settings="dropsde.scenario.data:Table",
    reader="dropsde.data.table:load_table",
    sample="dropsde.objectives.datasets:from_rows",
)
DATA["arrays"] = DataKind(
    settings="dropsde.scenario.data:Arrays",
    reader="dropsde.data.rows:load_arrays",
    sample="dropsde.objectives.datasets:from_rows",
)
DATA["fashion_mnist"] = DataKind(
    settings="dropsde.scenario.data:Idx",
    reader="dropsde.data.images:load_idx",
    sample="dropsde.objectives.datasets:from_images",
)
DATA["mnist"] = DataKind(
    settings="dropsde.scenario.data:Idx",
    reader="dropsde.data.images:load_idx",
    sample="dropsde.objectives.datasets:from_images",
)
DATA["cifar10"] = DataKind(
    settings="dropsde.scenario.data:Cifar",
    reader="dropsde.data.images:load_cifar",
    sample="dropsde.objectives.datasets:from_images",
)
DATA["text"] = DataKind(
    settings="dropsde.scenario.data:Text",
    reader="dropsde.data.corpus:load_corpus",
    sample="dropsde.models.language.model:sample",
)

CRITERIA["squared"] = CriterionKind(
    "dropsde.objectives.criteria:SquaredLoss", "dropsde.scenario.criterion:Squared"
)
CRITERIA["cross_entropy"] = CriterionKind(
    "dropsde.objectives.criteria:CrossEntropyLoss", "dropsde.scenario.criterion:CrossEntropy"
)
CRITERIA["custom"] = CriterionKind(
    "dropsde.objectives.criteria:OwnLoss", "dropsde.scenario.criterion:Custom"
)

registry.NOISES.add(
    "scenario.noise",
    none=":NoNoise",
    bernoulli=":Bernoulli",
    gaussian=":Gaussian",
    ou=":OrnsteinUhlenbeck",
    telegraph=":Telegraph",
)
registry.PLACES.add(
    "objectives.places",
    units=":units",
    hidden=":hidden",
    inputs=":inputs",
    weights=":weights",
    labels=":labels",
    dropout=":dropout",
    gradient=":gradient",
)
registry.DYNAMICS.add("scenario.dynamics", flow=":Flow", descent=":Descent")
registry.METHODS.add("engines.optimizers", euler=":Euler", heun=":Heun")
registry.OPTIMIZERS.add("engines.optimizers", sgd=":SGD", adam=":Adam", adamw=":AdamW")
registry.ENGINES.add(
    "engines", torch=".torch_engine:TorchEngine", torchsde=".torchsde_engine:TorchsdeEngine"
)

BASELINES["noiseless"] = BaselineKind(
    "dropsde.runner.baselines.simulated:noiseless", dashes=(0, (1, 1.4))
)
BASELINES["averaged"] = BaselineKind(
    "dropsde.runner.baselines.simulated:averaged", dashes=(0, (4, 2))
)
BASELINES["implicit"] = BaselineKind(
    "dropsde.runner.baselines.simulated:implicit", dashes=(0, (7, 2)), needs=("noiseless",)
)
BASELINES["predicted"] = BaselineKind("dropsde.runner.baselines.predicted:predicted")
BASELINES["katzenberger"] = BaselineKind(
    "dropsde.runner.baselines.slow_flow:katzenberger", dashes=(0, (5, 1.5, 1, 1.5))
)
BASELINES["limit"] = BaselineKind("dropsde.runner.baselines.slow_flow:limit")

registry.ANALYSES.add(
    "analysis",
    crossover=".crossover:ANALYSIS",
    regularizer=".regularizer:ANALYSIS",
    long_run=".long_run:ANALYSIS",
    rate=".rate:ANALYSIS",
    small_noise=".small_noise:ANALYSIS",
    early_stopping=".early_stopping:ANALYSIS",
    bounds=".bounds:ANALYSIS",
    settled=".settled:ANALYSIS",
    step=".step_check:ANALYSIS",
    noise=".noise_check:ANALYSIS",
    torchsde=".torchsde_check:ANALYSIS",
)

FIGURES["headline"] = FigureKind("dropsde.report.figures.quantities:headline")
FIGURES["trajectories"] = FigureKind(
    "dropsde.models.student.figures:trajectories",
    animation="dropsde.models.student.figures:animation",
    motion="dropsde.models.student.figures:motion",
)
FIGURES["recovered_weights"] = FigureKind("dropsde.models.sparse.figures:recovered_weights")
FIGURES["parts"] = FigureKind("dropsde.report.figures.parts:parts")
FIGURES["prediction"] = FigureKind("dropsde.report.figures.theory:prediction")
FIGURES["crossover"] = FigureKind("dropsde.report.figures.theory:crossover")
FIGURES["slow_flow"] = FigureKind("dropsde.report.figures.theory:slow_flow")
FIGURES["regularization_rate"] = FigureKind("dropsde.report.figures.theory:regularization_rate")
FIGURES["time_course"] = FigureKind("dropsde.report.figures.quantities:time_course")
FIGURES["own_measurements"] = FigureKind("dropsde.report.figures.quantities:own_measurements")
FIGURES["final_values"] = FigureKind("dropsde.report.figures.quantities:final_values")
FIGURES["final_map"] = FigureKind("dropsde.report.figures.quantities:final_map")
FIGURES["spectrum"] = FigureKind("dropsde.models.factorization.figures:spectrum")
FIGURES["induced_regularizer"] = FigureKind(
    "dropsde.models.factorization.figures:induced_regularizer"
)
FIGURES["learning_curves"] = FigureKind("dropsde.models.factorization.figures:learning_curves")
FIGURES["rmse_table"] = FigureKind("dropsde.models.factorization.figures:rmse_table")
FIGURES["capacity"] = FigureKind("dropsde.models.network.figures:capacity")
FIGURES["path_norm"] = FigureKind("dropsde.models.network.figures:path_norm")
FIGURES["keep_rate"] = FigureKind("dropsde.models.network.figures:keep_rate")
FIGURES["optimum"] = FigureKind("dropsde.report.figures.theory:optimum")
FIGURES["bounds"] = FigureKind("dropsde.report.figures.theory:bounds")
FIGURES["collapse"] = FigureKind("dropsde.report.figures.theory:collapse")
FIGURES["noise"] = FigureKind("dropsde.report.figures.noise:noise")
