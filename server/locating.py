"""Finds the folder of every model that a job names, and of every base that those rest on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from onecard.pipeline.errors import JobError
from onecard.pipeline.hub.model_files import ADAPTER_CONFIG
from onecard.pipeline.inputs import DataFile, Inputs
from onecard.pipeline.spec import EarlierJob, Job, Part
from onecard.server.models import Place, Places
from onecard.store.home import Home


@dataclass(frozen=True)
class Named:
    name: str
    place: Place


@dataclass(frozen=True, kw_only=True)
class Earlier:
    """What an earlier job made."""

    folder: Path
    base: Named | None
    """None if the folder holds a whole model."""
    model: Named
    """The earlier job's `model`."""


def locate(
    job: Job,
    places: Places,
    find_earlier: Callable[[EarlierJob, Part], Earlier],
    datasets: dict[str, DataFile],
    home: Home,
) -> Inputs:
    # Policies come first, so that where earlier jobs differ in a model's commit, the policy's is kept.
    wanted = sorted(job.earlier().items(), key=lambda item: item[1][1] != "policy")
    search = _Search(job, places, {name: find_earlier(*part) for name, part in wanted})
    search.run()
    return Inputs(
        datasets=datasets,
        models={name: str(place.folder) for name, place in search.found.items()},
        bases=search.bases,
        hub={name: place.pinned for name, place in search.found.items() if place.pinned},
        rules=home.rewards,
    )


@dataclass(frozen=True)
class _Search:
    job: Job
    places: Places
    earlier: Mapping[str, Earlier]
    found: dict[str, Place] = field(default_factory=dict)
    bases: dict[str, str] = field(default_factory=dict)

    def run(self) -> None:
        job = self.job
        names = sorted(job.model_names(tokenizer=False), key=lambda name: (name != job.model_name, name))
        if taken := self.earlier.keys() & job.model_names():
            raise JobError(f"{min(taken)!r} stands for an earlier job here, so no model can have that name.")
        self.found.update({name: self._find(name, self.places) for name in names})
        self.found.update({name: Place(earlier.folder) for name, earlier in self.earlier.items()})
        self._check_adapters()
        self.bases.update({name: self._one_name(self._base(name)) for name in names if self.found[name].is_adapter})
        for name, earlier in self.earlier.items():
            self._require_same_model(name, earlier)
            if earlier.base:
                self.bases[name] = self._one_name(replace(earlier.base, place=self._restored(earlier.base.place)))
        # Last, so that no base is taken for a tokenizer whose weights will never be fetched.
        if job.tokenizer and job.tokenizer not in self.found:
            self.found[job.tokenizer] = self.places.find(job.tokenizer, weights=False)

    def _find(self, name: str, places: Places) -> Place:
        """A Hub id with no revision stays at the commit that an earlier job trained on."""
        used = (one.place for earlier in self.earlier.values() for one in (earlier.base, earlier.model) if one)
        same = next((place for place in used if place.pinned and place.pinned.repo == name), None)
        return self._restored(same) if same and not places.folder(name) else places.find(name)

    def _restored(self, place: Place) -> Place:
        if place.pinned and not place.folder.is_dir():
            return self.places.on_hub(place.pinned.repo, place.pinned.commit)
        return place

    def _check_adapters(self) -> None:
        job = self.job
        if job.base and not self.found[job.model_name].is_adapter:
            raise JobError(f"'base' is for a model that is a PEFT adapter, and {job.model} is not one. Leave it out.")
        for name, place in self.found.items():
            # transformers would put the one on the other, and say nothing.
            if (place.folder / ADAPTER_CONFIG).exists() and not place.is_adapter:
                raise JobError(f"{name} holds both a whole model and an adapter. Give each a folder of its own.")

    def _base(self, adapter: str) -> Named:
        own = adapter == self.job.model_name
        # A stranger's config does not get to choose among this machine's folders.
        places = replace(self.places, beside=None) if self.found[adapter].pinned else self.places
        try:
            name = self.job.base if own and self.job.base else self.found[adapter].stated_base()
            place = self.found.get(name) or self._find(name, places)
            if place.is_adapter:
                raise JobError(f"{name} is an adapter too.")
        except JobError as error:
            remedy = "Give its base as the job's 'base'." if own else "Correct base_model_name_or_path in its config."
            raise JobError(f"{adapter} is a PEFT adapter, and its base cannot be used. {error} {remedy}") from None
        return Named(name, place)

    def _one_name(self, base: Named) -> str:
        """Roles share a backbone when their bases have one name."""
        if name := next((name for name, place in self.found.items() if place.same_as(base.place)), None):
            return name
        pinned, name = base.place.pinned, base.name
        if name in self.found:
            name = f"{pinned.repo}@{pinned.commit}" if pinned else str(base.place.folder)
        self.found[name] = base.place
        return name

    def _require_same_model(self, name: str, earlier: Earlier) -> None:
        wanted, part = self.job.earlier()[name]
        if part == "policy" and not earlier.model.place.same_as(self.found[self.job.model_name]):
            pinned = earlier.model.place.pinned
            model = f"{pinned.repo}@{pinned.commit}" if pinned else earlier.model.name
            raise JobError(
                f"The policy of {wanted.job} began as {model}, and this job's model is {self.job.model_name}. "
                f"Give 'model: {model}'."
            )
