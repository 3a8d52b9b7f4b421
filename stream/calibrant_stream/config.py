"""The service's configuration: a TOML file, overridden by CALIBRANT_SECTION__KEY variables."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.encoders.runtimes.choice import BackendName
from calibrant_models.errors import UserError
from calibrant_models.files import is_url
from calibrant_models.reports.source import DateOrder
from calibrant_models.schema import TimeFormat
from calibrant_models.settings import Section, read_settings

Role = Literal["scorer", "sink", "monitor"]
TopicKind = Literal["narratives", "calibrated", "labels", "alerts", "dead_letters", "bundles", "progress"]
ROLES: tuple[Role, ...] = get_args(Role)
TOPIC_KINDS: tuple[TopicKind, ...] = get_args(TopicKind)
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")]
InputFormat = Literal["json", "registry", "connect", "debezium"]
Url = Annotated[str, Field(pattern=r"^https?://[^@\s]+$")]  # without a login, which would reach the logs
S3Url = Annotated[str, Field(pattern=r"^s3://[^/]+")]
RECEIVERS = {
    "hooks.slack.com": "slack",
    **dict.fromkeys(("webhook.office.com", "logic.azure.com", "api.powerplatform.com"), "teams"),
    "events.pagerduty.com": "pagerduty",
    "events.eu.pagerduty.com": "pagerduty",
}
SECRETS = {"kafka": ("password", "schema_registry_login"), "monitor": ("routing_key",)}
Port = Annotated[int, Field(ge=0, le=65535)]


class Formats(Section):
    narratives: InputFormat = "json"
    labels: InputFormat = "json"
    calibrated: Literal["json", "registry", "connect"] = "json"


class Deletes(Section):
    narratives: Literal["withdraw", "ignore"] = "withdraw"
    labels: Literal["withdraw", "ignore"] = "withdraw"


class Kafka(Section):
    bootstrap: str = Field("127.0.0.1:9092", pattern=r"^[^\s,/]+:\d+(, ?[^\s,/]+:\d+)*$")
    prefix: Name = "calibrant"
    start: Literal["earliest", "latest"] = "earliest"
    create_topics: bool = True
    partitions: int = Field(4, ge=1)  # of narratives and calibrated, where they are created
    topics: dict[TopicKind, Name] = {}
    groups: dict[Role, Name] = {}
    transactional_id_prefix: Name | None = None
    session_timeout_s: float = Field(30, ge=1)
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "PLAIN"
    username: str | None = None
    password: SecretStr | None = None
    token_url: Url | None = None
    oauth_scope: str | None = None
    oauth_extensions: dict[str, str] = {}
    aws_region: str | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "snappy"  # aiokafka's lz4 is the slow kind
    schema_registry: Url | None = None
    schema_registry_login: SecretStr | None = None  # user:password
    schema_registry_ca_file: Path | None = None
    formats: Formats = Formats()
    deletes: Deletes = Deletes()
    fields: dict[str, Annotated[str, Field(pattern=r"^[^.]+(\.[^.]+)*$")]] = {}

    def topic(self, kind: TopicKind) -> str:
        return self.topics.get(kind) or f"{self.prefix}.{kind.replace('_', '-')}"

    def group(self, role: Role) -> str:
        return self.groups.get(role) or f"{self.prefix}.{role}"

    def transactional_id(self, partition: int | str) -> str:
        return f"{self.transactional_id_prefix or self.group('scorer')}-{partition}"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        sasl = self.security_protocol.startswith("SASL")
        if (sasl and self.sasl_mechanism == "OAUTHBEARER") != (bool(self.token_url) + bool(self.aws_region) == 1):
            raise ValueError("SASL with OAUTHBEARER needs one of token_url and aws_region, and nothing else takes them")
        if "registry" in dict(self.formats).values() and not self.schema_registry:
            raise ValueError("the format 'registry' needs schema_registry, its URL")
        if not self.aws_region and (sasl != bool(self.username) or (sasl and not self.password)):
            raise ValueError("a SASL security_protocol, username and CALIBRANT_KAFKA__PASSWORD go together")
        if (self.ca_file or self.cert_file) and not self.security_protocol.endswith("SSL"):
            raise ValueError("certificates need security_protocol SSL or SASL_SSL")
        for names in (list(map(self.topic, TOPIC_KINDS)), list(map(self.group, ROLES))):
            if len(set(names)) < len(names):
                raise ValueError(f"each of {names} needs a name of its own")
        return self


class Scorer(Section):
    backend: BackendName = "auto"
    batch_size: int = Field(512, ge=1, le=10_000)
    deadline_ms: float = Field(50, ge=0)
    date_order: DateOrder | None = None  # these two take the place of the bundle's
    time_format: TimeFormat | None = None
    port: Port | None = None


class Sink(Section):
    path: S3Url | Path = Field(Path("parquet"), union_mode="left_to_right")
    roll_mb: float = Field(64, gt=0)
    roll_s: float = Field(60, gt=0)
    port: Port | None = None

    @field_validator("path")
    @classmethod
    def _is_known(cls, path: str | Path) -> str | Path:
        if isinstance(path, Path) and is_url(path):
            raise ValueError("must be a folder, or begin with s3://")
        return path


class Monitor(MonitorSettings):
    state: Path = Path("monitor.db")
    webhook: SecretStr | None = None  # such addresses often hold a token
    webhook_format: Literal["auto", "json", "slack", "teams", "pagerduty"] = "auto"
    routing_key: SecretStr | None = None
    port: Port | None = None

    @property
    def receiver(self) -> str:
        """The webhook's format, with `auto` settled by its host."""
        if self.webhook_format != "auto":
            return self.webhook_format
        host = f".{urlsplit(self.webhook.get_secret_value()).hostname}" if self.webhook else ""
        return next((name for domain, name in RECEIVERS.items() if host.endswith(f".{domain}")), "json")

    @field_validator("webhook")
    @classmethod
    def _is_http(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("http://", "https://")):
            raise ValueError("must start with http:// or https://")
        return url


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CALIBRANT_", env_nested_delimiter="__", extra="forbid", frozen=True)

    bundle: Path
    policy: Path | None = None
    listen: str = "127.0.0.1"
    kafka: Kafka = Kafka()
    scorer: Scorer = Scorer()
    sink: Sink = Sink()
    monitor: Monitor = Monitor()

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def read_config(path: Path) -> Config:
    """Relative paths are taken from the file's own folder."""

    def build(content: dict[str, Any]) -> Config:
        for section, key in ((section, key) for section, keys in SECRETS.items() for key in keys):
            if isinstance(content.get(section), dict) and key in content[section]:
                variable = f"CALIBRANT_{section}__{key}".upper()
                raise UserError(f"{path} holds {section}.{key}. Remove it, and set {variable} instead.")
        return Config(**content)

    def anchored(section: Any) -> Any:
        changes = {name: anchored(value) for name, value in section if isinstance(value, Section)}
        paths = {name: path.parent / value.expanduser() for name, value in section if isinstance(value, Path)}
        return section.model_copy(update=changes | paths)

    config: Config = anchored(read_settings(path, build))
    return config
