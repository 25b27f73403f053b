"""The built-in plugins. Each part is named by its import path, so listing them imports none."""

from kdforge import hookimpl


def _lazy(package: str, **targets: str) -> dict[str, str]:
    return {name: f"{__name__}.{package}.{target}" for name, target in targets.items()}


@hookimpl
def kdforge_datasets() -> dict[str, str]:
    return _lazy("datasets", folder="folder:Folder", sample="sample:Sample")


@hookimpl
def kdforge_teachers() -> dict[str, str]:
    return _lazy("models", coatnet="timm_family:CoAtNet", timm="timm_family:TimmTeacher")


@hookimpl
def kdforge_students() -> dict[str, str]:
    return _lazy("models", resnet="timm_family:ResNet", timm="timm_family:TimmStudent")


@hookimpl
def kdforge_losses() -> dict[str, str]:
    return _lazy(
        "losses",
        ce="ce:ce",
        hkd="hkd:hkd",
        rkd_distance="rkd_distance:rkd_distance",
        rkd_angle="rkd_angle:rkd_angle",
        gram="gram:Gram",
        multiscale_relation="multiscale_relation:MultiscaleRelation",
    )


@hookimpl
def kdforge_evaluators() -> dict[str, str]:
    return _lazy("evaluators", accuracy="accuracy:Accuracy", relation="relation:Relation")


@hookimpl
def kdforge_tasks() -> dict[str, str]:
    return _lazy("tasks", classification="classification:Classification")
