"""Every kind of every part that dropsde has. A new kind is one file and one entry here.

Entries are names and not imports, so that reading this file loads no library.
"""

from typing import Any

from dropsde import registry


def add_model(kind: str, home: str, settings: str, objective: str) -> None:
    registry.MODELS.add(f"models.{home}", **{kind: settings})
    registry.OBJECTIVES.add(f"models.{home}", **{kind: objective})


def add_data(kind: str, settings: str, reader: str, sample: str) -> None:
    registry.DATA.add("scenario.data", **{kind: settings})
    registry.READERS.add("data", **{kind: reader})
    registry.SAMPLES.add("", **{kind: sample})


def add_baseline(name: str, job: str, dashes: Any) -> None:
    registry.BASELINES.add("runner.baselines", **{name: job})
    registry.DASHES[name] = dashes


def add_figures(module: str, names: str, kinds: str = "") -> None:
    registry.FIGURES.add(module, **{name: f":{name}" for name in names.split()})
    registry.KINDS_SHOWN |= {name: set(kinds.split()) for name in names.split() if kinds}


add_model("student_teacher", "student", ".settings:StudentTeacher", ".model:objective")
add_model("matrix_sensing", "factorization", ".settings:MatrixSensing", ".sensing:objective")
add_model(
    "matrix_completion", "factorization", ".settings:MatrixCompletion", ".completion:objective"
)
add_model("linear", "network", ".settings:Linear", ".dense:objective")
add_model("mlp", "network", ".settings:MLP", ".dense:objective")
add_model("cnn", "network", ".settings:CNN", ".convolutional:cnn")
add_model("alexnet", "network", ".settings:AlexNet", ".convolutional:alexnet")
add_model("sparse_regression", "sparse", ":SparseRegression", ":objective")
add_model("transformer", "language", ".settings:Transformer", ".model:objective")
add_model("custom", "own", ".settings:Custom", ".custom:objective")
add_model("module", "own", ".settings:Module", ".module:objective")

registry.KERNELS["cpu"].add(
    "models",
    student_teacher=".student.fused:FusedStudent",
    matrix_sensing=".factorization.fused_sensing:FusedSensing",
    matrix_completion=".factorization.fused:FusedCompletion",
    linear=".network.fused:FusedDense",
    mlp=".network.fused:FusedDense",
    cnn=".network.fused_cnn:FusedCNN",
    sparse_regression=".sparse_kernel:FusedSparse",
)
registry.KERNELS["cuda"].add("models", student_teacher=".student.fused_triton:FusedTriton")
registry.PROBES.add("models", student_teacher=".student.probe:equalization_job")
registry.PREDICTIONS.add(
    "models",
    student_teacher=".student.prediction:StudentClosure",
    matrix_sensing=".factorization.prediction:EffectiveFlow",
    matrix_completion=".factorization.prediction:EffectiveFlow",
)

_TABLE, _IMAGES = "objectives.datasets:from_rows", "objectives.datasets:from_images"
add_data("ratings", ":Ratings", ".ratings:load_ratings", "models.factorization.ratings:sample")
add_data("table", ":Table", ".table:load_table", _TABLE)
add_data("arrays", ":Arrays", ".table:load_arrays", _TABLE)
add_data("fashion_mnist", ":Idx", ".idx:load_idx", _IMAGES)
add_data("mnist", ":Idx", ".idx:load_idx", _IMAGES)
add_data("cifar10", ":Cifar", ".cifar:load_cifar", _IMAGES)
add_data("text", ":Text", ".corpus:load_corpus", "models.language.windows:sample")

registry.CRITERIA.add(
    "scenario.criterion", squared=":Squared", cross_entropy=":CrossEntropy", custom=":Custom"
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
)
registry.DYNAMICS.add("scenario.dynamics", flow=":Flow", descent=":Descent")
registry.METHODS.add("engines.optimizers", euler=".sgd:Euler", heun=".heun:Heun")
registry.OPTIMIZERS.add(
    "engines.optimizers", sgd=".sgd:SGD", adam=".adam:Adam", adamw=".adam:AdamW"
)
registry.ENGINES.add(
    "engines", torch=".torch_engine:TorchEngine", torchsde=".torchsde_engine:TorchsdeEngine"
)

add_baseline("noiseless", ".simulated:noiseless", (0, (1, 1.4)))
add_baseline("averaged", ".simulated:averaged", (0, (4, 2)))
add_baseline("predicted", ".predicted:predicted", "solid")
add_baseline("katzenberger", ".slow_flow:katzenberger", (0, (5, 1.5, 1, 1.5)))
add_baseline("limit", ".slow_flow:limit", "solid")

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

add_figures("report.finals", "headline")
add_figures("models.student.trajectories", "trajectories", "student_teacher")
add_figures("models.sparse", "recovered_weights", "sparse_regression")
add_figures("report.prediction", "prediction crossover")
add_figures("report.theory", "slow_flow regularization_rate")
add_figures("report.curves", "time_course own_measurements")
add_figures("report.finals", "final_values final_map")
add_figures(
    "models.factorization.figures",
    "spectrum induced_regularizer learning_curves rmse_table",
    "matrix_sensing matrix_completion",
)
add_figures("models.network.figures", "capacity path_norm", "linear mlp cnn alexnet custom")
add_figures("report.theory", "optimum bounds collapse")
add_figures("report.noise", "noise")
registry.ANIMATIONS.add("models.student.animation", trajectories=":animation")
registry.MOTIONS.add("models.student.animation", trajectories=":motion")
