"""The built-in plugins. Each part is named by its import path, so listing them imports none."""

from kdforge import hookimpl


def _lazy(*package: str, **targets: str) -> dict[str, str]:
    return {name: ".".join((__name__, *package, target)) for name, target in targets.items()}


@hookimpl
def kdforge_datasets() -> dict[str, str]:
    return _lazy(
        "vision.datasets",
        folder="folder:Folder",
        table="table:Table",
        huggingface="huggingface:HuggingFace",
        cifar10="torchvision_sets:Cifar10",
        cifar100="torchvision_sets:Cifar100",
        mnist="torchvision_sets:Mnist",
        fashion_mnist="torchvision_sets:FashionMnist",
        imagenet="torchvision_sets:ImageNet",
        sample="sample:Sample",
    ) | _lazy(
        text="text.dataset:Texts",
        corpus="text.embed.corpus:Corpus",
        gallery="vision.embed.gallery:Gallery",
        gallery_table="vision.embed.gallery:GalleryTable",
        photographs="vision.super_resolution.dataset:Photographs",
        clips="vision.clips.dataset:Clips",
        given_images="memory.datasets:GivenImages",
        given_texts="memory.datasets:GivenTexts",
        given_tensors="memory.datasets:GivenTensors",
    )


@hookimpl
def kdforge_teachers() -> dict[str, str]:
    return _lazy(
        "vision.models",
        coatnet="timm_family:coatnet_teacher",
        timm="timm_family:timm_teacher",
        torchvision="torchvision_family:torchvision_teacher",
        transformers="transformers_family:transformers_teacher",
        cifar_resnet="cifar_family:cifar_teacher",
        custom="custom_family:custom_teacher",
        run="earlier_run:run_teacher",
        onnx="onnx_teacher:onnx_teacher",
        image_text="image_text:image_text_teacher",
    ) | _lazy(
        ensemble="classify.ensemble:Ensemble",
        spreading="classify.spreading:Spreading",
        transformers_text="text.family:text_teacher",
        sentence_transformers="text.embed.family:sentence_teacher",
        vectors="embed.vectors:vectors_teacher",
        zero_shot_text="text.zero_shot:zero_shot_text_teacher",
        edsr="vision.super_resolution.models:edsr_teacher",
        custom_enlarger="vision.super_resolution.models:own_teacher",
        module="memory.models:module_teacher",
        text_module="memory.models:text_module_teacher",
    )


@hookimpl
def kdforge_students() -> dict[str, str]:
    return _lazy(
        "vision.models",
        resnet="timm_family:resnet_student",
        timm="timm_family:timm_student",
        torchvision="torchvision_family:torchvision_student",
        transformers="transformers_family:transformers_student",
        cifar_resnet="cifar_family:cifar_student",
        custom="custom_family:custom_student",
        run="earlier_run:run_student",
    ) | _lazy(
        transformers_text="text.family:text_student",
        sentence_transformers="text.embed.family:sentence_student",
        static="text.embed.static:static_student",
        edsr="vision.super_resolution.models:edsr_student",
        custom_enlarger="vision.super_resolution.models:own_student",
        module="memory.models:module_student",
        text_module="memory.models:text_module_student",
    )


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
        feature="feature:Feature",
        hint="hint:Hint",
        similarity="similarity:Similarity",
        fsp="fsp:Fsp",
        temporal_relation="temporal_relation:temporal_relation",
        dkd="dkd:dkd",
        dist="dist:dist",
        ofa="ofa:Ofa",
        rsd="rsd:Rsd",
        pkt="pkt:pkt",
        attention="attention:Attention",
        nst="nst:Nst",
        cwd="cwd:Cwd",
        mgd="mgd:Mgd",
        review="review:Review",
        crd="crd:Crd",
        hidden="hidden:Hidden",
        align="align:Align",
        bank="bank:Bank",
        cosine_softmax="cosine_softmax:CosineSoftmax",
        l1="l1:l1",
        l1_teacher="l1:l1_teacher",
        bce="bce:bce",
        bce_teacher="bce:bce_teacher",
        mse="mse:mse",
        mse_teacher="mse:mse_teacher",
    )


@hookimpl
def kdforge_evaluators() -> dict[str, str]:
    return _lazy(
        "evaluators",
        accuracy="accuracy:Accuracy",
        balanced="balanced:Balanced",
        agreement="agreement:Agreement",
        calibration="calibration:Calibration",
        knn="knn:Knn",
        retrieval="retrieval:Retrieval",
        neighbours="neighbours:Neighbours",
        index="index:Index",
        relation="relation:Relation",
        cka="cka:Cka",
        rkd="rkd:Rkd",
        cost="cost:Cost",
        multilabel="multilabel:Multilabel",
        regression="regression:Regression",
    ) | _lazy(fidelity="vision.super_resolution.fidelity:Fidelity", temporal="vision.clips.evaluator:Temporal")


@hookimpl
def kdforge_tasks() -> dict[str, str]:
    return _lazy(
        classification="vision.classify.task:Classification",
        image_multilabel="vision.classify.task:Multilabel",
        image_regression="vision.classify.task:Regression",
        text_classification="text.task:TextClassification",
        text_multilabel="text.task:TextMultilabel",
        text_regression="text.task:TextRegression",
        tensor_classification="memory.tasks:TensorClassification",
        tensor_multilabel="memory.tasks:TensorMultilabel",
        tensor_regression="memory.tasks:TensorRegression",
        image_embedding="vision.embed.task:ImageEmbedding",
        text_embedding="text.embed.task:TextEmbedding",
        super_resolution="vision.super_resolution.task:SuperResolution",
        clip_classification="vision.clips.task:ClipClassification",
    )


@hookimpl
def kdforge_transforms() -> dict[str, str]:
    return _lazy("transforms", prune="prune:prune", quantize="quantize:quantize")


@hookimpl
def kdforge_candidates() -> dict[str, str]:
    return _lazy(
        image_classifiers="vision.classify.offers:for_images",
        text_classifiers="text.offers:for_texts",
        image_encoders="vision.embed.template:for_images",
        text_encoders="text.embed.template:for_texts",
    )


@hookimpl
def kdforge_formats() -> dict[str, str]:
    return _lazy("formats", onnx="onnx_file:Onnx", pt2="pt2_file:Pt2", executorch="executorch_file:ExecuTorch")


@hookimpl
def kdforge_wrappers() -> dict[str, str]:
    return _lazy(any_module="memory.borrowed:Borrowed")
