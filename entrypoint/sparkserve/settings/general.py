"""The general settings: those that mean the same for every recipe."""

import ipaddress
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from sparkserve.base.entries import Entry, clip, is_secret
from sparkserve.base.findings import Finding, error

Model = TypeVar("Model", bound=BaseModel)

IMAGE_NAME = r"^[A-Za-z0-9][A-Za-z0-9_./:@-]*$"

# Each of these sets one flag, in any recipe. A recipe gives its own defaults under `settings`.
FLAG_SETTINGS = {
    "MAX_MODEL_LEN": "--max-model-len",
    "GPU_MEMORY_UTILIZATION": "--gpu-memory-utilization",
    "MAX_NUM_SEQS": "--max-num-seqs",
    "MAX_NUM_BATCHED_TOKENS": "--max-num-batched-tokens",
    "TENSOR_PARALLEL_SIZE": "--tensor-parallel-size",
    "SERVED_MODEL_NAME": "--served-model-name",
}


def _address(value: str) -> str:
    return str(ipaddress.ip_address("127.0.0.1" if value == "localhost" else value))


def _absolute(value: str) -> str:
    if not Path(value).is_absolute():
        raise ValueError("it must be a full path, starting with /")
    return value


def _header_safe(key: SecretStr) -> SecretStr:
    if not all("!" <= character <= "~" for character in key.get_secret_value().replace(" ", "")):
        raise ValueError("an HTTP header can carry printable ASCII only")
    return key


def _node_list(value: str) -> str:
    nodes = [node.strip() for node in value.split(",")]
    if not all(re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*(:\d{1,5})?", node, re.ASCII) for node in nodes):
        raise ValueError("each node is a host name or IPv4 address, optionally as user@host:ssh-port")
    if len(set(nodes)) < len(nodes):
        raise ValueError("a node is listed twice")
    return ",".join(nodes)


NodeList = Annotated[str, AfterValidator(_node_list)]
Address = Annotated[str, AfterValidator(_address)]
FullPath = Annotated[str, AfterValidator(_absolute)]
Token = Annotated[SecretStr, AfterValidator(_header_safe)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, case_sensitive=True, str_strip_whitespace=True)

    RECIPE: str | None = Field(None, examples=["qwen3-4b"])
    PORT: int = Field(8000, ge=1024, le=65535, examples=[8000])
    BIND_ADDRESS: Address = Field("127.0.0.1", examples=["127.0.0.1"])
    API_KEY: Token | None = Field(None, exclude=True, examples=["a-long-random-text"])
    HF_TOKEN: Token | None = Field(None, exclude=True, examples=["hf_..."])
    MODEL_PATH: FullPath | None = Field(None, examples=["/data/models/my-model"])
    EXTRA_VLLM_ARGS: str | None = Field(None, exclude=True, repr=False, examples=["--seed 1"])
    ALLOW_EMPTY_ENV: str | None = Field(None, examples=["NAME,NAME"])
    ALLOW_HIGH_MEMORY: bool = Field(False, examples=[1])
    CLUSTER_NODES: NodeList | None = Field(None, examples=["spark1,spark2"])
    MASTER_PORT: int = Field(29501, ge=1024, le=65535, examples=[29501])
    ETH_IF: str | None = Field(None, examples=["enp1s0f1np1"])
    IB_IF: str | None = Field(None, examples=["rocep1s0f1,roceP2p1s0f1"])
    ALLOW_LOCK_DRIFT: bool = Field(False, examples=[1])
    RECIPE_IMAGE: str | None = Field(None, pattern=IMAGE_NAME, max_length=300, examples=["vllm-node"])
    RECIPE_DEVICE: Literal["gpu", "cpu"] | None = Field(None, examples=["cpu"])
    SKIP_MODS: str | None = Field(None, examples=["all"])
    MODS_PATH: str | None = Field(None, exclude=True, examples=["~/spark-vllm-docker"])
    CONTAINER_NAME: str | None = Field(None, pattern=r"^[A-Za-z0-9][\w.-]+$", examples=["vllm_node"])
    LOCAL_IP: str | None = Field(None, examples=["192.168.177.11"])
    COPY_HOSTS: str | None = Field(None, examples=["192.168.177.12"])
    CLUSTER_LINKS: str | None = Field(None, examples=["[]"])
    DEMO_BASE_IMAGE: str | None = Field(None, examples=["sparkserve-base:local"])
    APT_SNAPSHOT: str | None = Field(None, pattern=r"^(none|\d{8}T\d{6}Z)$", examples=["none"])
    SPARK_BASE_IMAGE: str | None = Field(None, examples=["nvidia/cuda@sha256:..."])

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Take values only from entries, which know their origin, and never from this process."""
        return (init_settings,)


def setting_fields(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """The model's fields by their names in `.env`."""
    return {field.alias or name: field for name, field in model.model_fields.items()}


def _full_path_fix(path: str) -> str | None:
    path = re.sub(r"^\$(HOME\b|\{HOME\})", "~", path)
    if "\0" not in path and (path.startswith(("~/", ".")) or os.path.isdir(path)):
        return f"Write MODEL_PATH={clip(os.path.abspath(os.path.expanduser(path)))}"
    return None


def read_settings(model: type[Model], entries: Mapping[str, Entry]) -> tuple[Model, list[Finding]]:
    """Fill `model` from the entries. A bad value becomes a finding, so the rest can still be checked."""
    fields = setting_fields(model)
    values: dict[str, Any] = {name: entries[name].value.strip() for name in fields if name in entries}
    try:
        return model(**values), []
    except ValidationError as invalid:
        reasons = {str(problem["loc"][0]): problem["msg"] for problem in invalid.errors()}
    findings = []
    for name, reason in reasons.items():
        field = fields[name]
        example = field.examples[0] if field.examples else field.default
        reason = reason.removeprefix("Value error, ")
        fix = "Paste it again, on its own." if is_secret(name) else f"Write a line like {name}={example}"
        if name == "MODEL_PATH":
            fix = _full_path_fix(values[name]) or fix
        findings.append(error("bad-setting", f"{entries[name]}: {reason}", fix))
    return model(**{name: value for name, value in values.items() if name not in reasons}), findings
