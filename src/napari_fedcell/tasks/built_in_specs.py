"""The specifications of the built-in tasks: cells with its two baselines, grading and lesions."""

from dataclasses import replace

from napari_fedcell.tasks.spec import TaskSpec

CELLS_SPEC = TaskSpec(
    import_path="napari_fedcell.tasks.cells.task:TASK",
    architecture="cellpose-unet",
    purpose="segment cells",
    network_description="a flow-predicting network",
    metric_names=("ap50", "pq", "ap75", "dice"),
    quick_run_options={"width": 8},
    starts_from_default_model=True,
)
PLAIN_UNET_SPEC = replace(
    CELLS_SPEC,
    import_path="napari_fedcell.tasks.cells.baselines.plain_unet:TASK",
    architecture="plain-unet",
    network_description="a plain U-Net",
    starts_from_default_model=False,
    is_for_studies_only=True,
)
STARDIST_SPEC = replace(
    PLAIN_UNET_SPEC,
    import_path="napari_fedcell.tasks.cells.baselines.stardist:TASK",
    architecture="stardist",
    network_description="StarDist",
    extra="stardist",
)

GRADING_SPEC = TaskSpec(
    import_path="napari_fedcell.tasks.grading.task:TASK",
    architecture="stream-classifier",
    purpose="grade H&E tissue, for research",
    network_description="ResNet encoders with a dense head",
    metric_names=("accuracy",),
    extra="grading",
    plan_defaults={
        "strategy": "fedprox",
        "rounds": 10,
        "local_epochs": 3,
        "tuning": 0,
        "learning_rate": 3e-4,
        "weight_decay": 1e-4,
        "freeze_statistics": False,
    },
    quick_run_options={"encoder": "resnet18.a1_in1k"},
    keeps_best=True,
)

_FROM_SCRATCH = {"freeze_statistics": False, "tuning": 0, "local_epochs": 4, "learning_rate": 3e-3}
VOLUME_SPEC = TaskSpec(
    import_path="napari_fedcell.tasks.lesions.task:VOLUME_TASK",
    architecture="stu-net",
    purpose="outline brain lesions in MRI, for research",
    network_description="a 3D STU-Net",
    metric_names=("dice",),
    extra="lesions",
    plan_defaults=_FROM_SCRATCH | {"strategy": "fedyogi", "rounds": 90, "batch_size": 4},
    quick_run_options={"width": 4, "voxel_size": 6, "patch": [16, 16, 16]},
)
SLICE_SPEC = replace(
    VOLUME_SPEC,
    import_path="napari_fedcell.tasks.lesions.task:SLICE_TASK",
    architecture="slice-unet",
    network_description="a 2D U-Net on slices",
    plan_defaults=_FROM_SCRATCH | {"strategy": "fedavg", "rounds": 12},
    quick_run_options={"width": 4, "voxel_size": 6, "patch": [32, 32]},
)
