"""The one record that an environment and a log both fill in, and that the rules read."""

from dataclasses import dataclass, field, fields

from packaging.version import Version


@dataclass(frozen=True)
class Gpu:
    name: str
    #: Compute capability as an sm number: 86 for 8.6.
    arch: int | None


@dataclass
class Facts:
    """What is known. `None` means unknown, never absent."""

    python: Version | None = None
    torch: Version | None = None
    torch_cuda: Version | None = None
    cxx11_abi: bool | None = None
    #: The release and the folder of the toolkit that a build uses.
    nvcc: Version | None = None
    cuda_home: str | None = None
    gcc: Version | None = None
    clang: Version | None = None
    driver: str | None = None
    #: The newest CUDA that the driver supports.
    driver_cuda: Version | None = None
    gpus: list[Gpu] = field(default_factory=list)
    #: Every toolkit known to be installed, by folder.
    toolkits: dict[str, Version] = field(default_factory=dict)

    def as_json(self) -> dict[str, object]:
        record = {each.name: getattr(self, each.name) for each in fields(self)}
        record["gpus"] = [vars(gpu) for gpu in self.gpus]
        record["toolkits"] = {home: str(version) for home, version in self.toolkits.items()}
        return {
            name: str(value) if isinstance(value, Version) else value
            for name, value in record.items()
        }
