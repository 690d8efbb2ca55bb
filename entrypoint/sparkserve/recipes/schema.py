"""The recipe format. `recipes/recipe.schema.json` is generated from these classes."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    field_validator,
)

from sparkserve.engines.kind import EngineName
from sparkserve.settings.general import IMAGE_NAME as IMAGE_NAME

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
SettingName = Annotated[str, StringConstraints(pattern=r"^[A-Z][A-Z0-9_]*$")]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
FullPath = Annotated[str, StringConstraints(pattern=r"^(/[A-Za-z0-9_][A-Za-z0-9_.+-]*)+$")]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Scalar = bool | int | float | str
Capability = Literal[
    "chat", "knowledge", "tools", "reasoning", "json-schema", "recall", "embedding", "rerank", "completion"
]
EvidenceKind = Literal[
    "served-on-cpu", "kernels-on-h100", "engine-on-gpu", "flags-accepted", "reported", "run-on-spark"
]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class StepBytes(Part):
    drafted: int = Field(ge=0, description="Tokens drafted in each step. 0 is without a drafter.")
    gb: float = Field(gt=0, description="The GB of weights that one step of one stream reads.")


class Weights(Part):
    repo: Text = Field(pattern=r"^[^\s-]", description="A Hugging Face repository, or an absolute path.")
    revision: Text | None = Field(None, description="The commit. Unset, the first download's is kept.")
    size_gb: float | None = Field(None, gt=0, le=1e6, description="The weights' size in GB (10^9 bytes).")
    exclude: list[Text] = Field([], description="Patterns of files not to download.")
    tensors: Text | None = Field(
        None,
        description="How a drafter's tensors begin in a larger checkpoint. Only their shards are fetched.",
    )
    optional: bool = Field(
        False, description="Serve without this drafter where it cannot be had, or has no room."
    )
    on_disk_gb: dict[Text, Annotated[float, Field(ge=0, le=1e6)]] = Field(
        {}, description="The GB kept out of memory by each mod, the `image`, or Engram's `disk_offload`."
    )
    download: bool = Field(True, description="False where the image or vLLM fetches the weights itself.")
    architecture: Text | None = Field(None, description="From config.json. MODEL_PATH must hold the same.")
    heads: int | None = Field(None, ge=1, description="Attention heads, for checks before any download.")
    max_context: int | None = Field(None, ge=1, description="The model's own limit, for the same checks.")
    byte_budget: list[StepBytes] = Field([], description="On one Spark. `report` compares the speed with it.")


class Image(Part):
    name: Text = Field(pattern=IMAGE_NAME, max_length=300, description="Best pinned, as NAME@sha256:DIGEST.")
    python: FullPath | None = Field(None, description="The engine's Python. Unset, it is looked for.")
    pull: bool = Field(False, description="Pull it even if its name looks like a local tag.")
    build_args: list[Text] = Field([], description="What eugr's build script needs to make this image.")
    build: Text | None = Field(None, description="How to make this image, where nobody publishes it.")
    command: list[Text] = Field([], description="The image's own way to start vLLM, set up through `env`.")
    takes_args: bool = Field(False, description="Whether `command` hands its arguments on to vLLM.")
    port: int | None = Field(None, ge=1, le=65535, description="The port that `command` always listens on.")
    folders: list[FullPath] = Field([], description="Folders of the container to keep between starts.")
    weights_env: list[VariableName] = Field([], description="Variables that get the model's folder.")

    @property
    def is_local_tag(self) -> bool:
        """A name such as `vllm-node`, which its users build and no registry has."""
        return not (self.pull or "/" in self.name or "@" in self.name)


def _named(image: Any) -> Any:
    return {"name": image} if isinstance(image, str) else image


class Wheel(Part):
    name: Text = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")
    version: Text = Field(pattern=r"^[0-9][A-Za-z0-9.!+]*$")
    sha256: list[Sha256] = Field(min_length=1, description="Of each wheel file that may be used.")


class Setting(Part):
    default: Scalar = Field(description="Its type is the setting's type.")
    description: Text | None = None
    choices: list[Scalar] | None = None
    minimum: float | None = None
    maximum: float | None = None


class Evidence(Part):
    kind: EvidenceKind
    detail: Text = Field(description="Exactly what ran. A reported speed needs its method.")
    source: Text | None = Field(None, description="Who reported it, and where.")


class Recipe(Part):
    """One deployment. Its name is its file's name."""

    format: Literal[1] = Field(description="The version of this format.")
    description: Text | None = None
    model: Weights
    drafter: Weights | None = Field(None, description="A separate draft model to download.")
    engine: EngineName = Field("vllm", description="SGLang needs an `image` that has it.")
    device: Literal["gpu", "cpu"] = "gpu"
    needs_ptx: bool = Field(True, description="False if no kernel is PTX only: a CUDA 13.0 driver will do.")
    nodes: int = Field(1, ge=1, le=64, description="How many machines it needs.")
    cluster_only: bool = Field(False, description="Refuse --solo, instead of dropping to one GPU.")
    max_nodes: int | None = Field(None, ge=1, description="The most machines that it can use.")
    image: Annotated[Image | None, BeforeValidator(_named, json_schema_input_type=Text | Image | None)] = (
        Field(None, description="Another image than ours.")
    )
    wheels: list[Wheel] = Field([], max_length=20, description="Added to the image, without dependencies.")
    mods: list[Text] = Field([], description="Our vLLM plugins to turn on.")
    script_mods: list[Text] = Field([], description="Folders or zip files whose run.sh patches the image.")
    settings: dict[SettingName, Scalar | Setting] = Field(
        {}, description="What `.env` may change, with defaults."
    )
    args: dict[Text, JsonValue] = Field(
        {}, description="The engine's flags without the dashes. Null leaves one out."
    )
    essential: list[Text] = Field([], description="Flags that nobody may replace.")
    env: dict[VariableName, Scalar] = Field({}, description="The engine's environment.")
    warmup: list[Text] = Field([], description="FlashInfer modules to compile before the weights load.")
    capabilities: list[Capability] = Field(
        [], description="For `smoke`. Unset, it tries all that is offered."
    )
    cautions: list[Text] = Field([], description="Shown as warnings before every start.")
    evidence: list[Evidence] = Field([], description="What is known to work.")

    @field_validator("model")
    @classmethod
    def _is_whole(cls, model: Weights) -> Weights:
        if model.tensors or model.optional:
            raise ValueError("`tensors` and `optional` are for a drafter only")
        return model

    @property
    def needs_container(self) -> bool:
        """It runs on something other than the plain locked engine."""
        return bool(self.image or self.wheels or self.script_mods)

    @property
    def own_command(self) -> list[str]:
        return self.image.command if self.image else []

    @property
    def image_python(self) -> str | None:
        """The Python that has the engine. None is the one that the `vllm` command names."""
        named = self.image.python if self.image else None
        return named or (None if self.engine == "vllm" else "python3")

    def setting(self, name: str) -> Setting:
        declared = self.settings[name]
        return declared if isinstance(declared, Setting) else Setting(default=declared)


def json_schema() -> dict[str, JsonValue]:
    """The schema of a file. `extends` is followed as the file is read, so no `Recipe` has it."""
    schema = Recipe.model_json_schema()
    meaning = "The recipe that this one changes: a name or a path."
    schema["properties"]["extends"] = {"type": "string", "description": meaning}
    schema["anyOf"] = [{"required": schema.pop("required")}, {"required": ["extends"]}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
