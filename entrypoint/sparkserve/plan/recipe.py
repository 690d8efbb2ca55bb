"""The recipe format. `recipes/recipe.schema.json` is generated from these classes."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StringConstraints

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
SettingName = Annotated[str, StringConstraints(pattern=r"^[A-Z][A-Z0-9_]*$")]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Scalar = bool | int | float | str
Capability = Literal["chat", "knowledge", "tools", "reasoning", "json-schema", "recall"]
EvidenceKind = Literal["served-on-cpu", "kernels-on-h100", "flags-accepted", "reported", "run-on-spark"]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Weights(Part):
    repo: Text = Field(pattern=r"^[^\s-]", description="A Hugging Face repository, or an absolute path.")
    revision: Text | None = Field(None, description="The commit. Unset, the first download's is kept.")
    size_gb: float | None = Field(None, gt=0, description="The weights' size in GB (10^9 bytes).")
    exclude: list[Text] = Field([], description="Patterns of files not to download.")
    on_disk_gb: dict[Text, float] = Field({}, description="By mod: the GB that this mod keeps out of memory.")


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
    device: Literal["gpu", "cpu"] = "gpu"
    nodes: int = Field(1, ge=1, le=64, description="How many machines it needs.")
    mods: list[Text] = Field([], description="Our vLLM plugins to turn on.")
    settings: dict[SettingName, Scalar | Setting] = Field(
        {}, description="What `.env` may change, with defaults."
    )
    args: dict[Text, JsonValue] = Field(
        {}, description="vLLM's flags without the dashes. Null leaves one out."
    )
    essential: list[Text] = Field([], description="Flags that nobody may replace.")
    env: dict[VariableName, Scalar] = Field({}, description="The engine's environment.")
    warmup: list[Text] = Field([], description="FlashInfer modules to compile before the weights load.")
    capabilities: list[Capability] = Field(["chat"], description="What `smoke` may expect of the model.")
    cautions: list[Text] = Field([], description="Shown as warnings before every start.")
    evidence: list[Evidence] = Field([], description="What is known to work.")

    def setting(self, name: str) -> Setting:
        declared = self.settings[name]
        return declared if isinstance(declared, Setting) else Setting(default=declared)


def json_schema() -> dict[str, JsonValue]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Recipe.model_json_schema()}
