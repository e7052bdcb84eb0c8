import shutil
from itertools import count
from pathlib import Path

import pytest

from onecard.pipeline.spec import Reinforcing, Reward
from tests.workbench import Workbench


class SharingWorkbench(Workbench):
    """Many jobs begin with the same reward model, only to have one for PPO or GRPO. It is trained once."""

    def __init__(self, trained, *given, **settings):
        super().__init__(*given, **settings)
        self._trained = trained

    def run(self, count=None):
        first, *later = self.job.stages
        folder = self.folder / self.job.stage_name(0)
        needed = count != 0 and isinstance(first, Reward) and any(isinstance(stage, Reinforcing) for stage in later)
        if needed and not folder.exists():
            if (kept := self._trained.get(key := self._first_stage_key())) is None:
                super().run(1)
                self._trained[key] = shutil.copytree(folder, self.folder.with_name(f"{self.folder.name}-shared"))
            else:
                shutil.copytree(kept, folder)
        return super().run(count)

    def _first_stage_key(self):
        job = self.job.model_copy(update={"stages": self.job.stages[:1]})
        rows = [self.inputs.datasets[name].path.read_text() for name in job.stages[0].datasets]
        files = [file for name in sorted(job.model_names()) for file in Path(self.inputs.models[name]).iterdir()]
        return repr((job, self.card, rows, [(file, file.stat().st_mtime_ns) for file in files]))


@pytest.fixture(scope="session")
def reward_stages():
    return {}


@pytest.fixture
def job(tmp_path, model, reward_stages):
    numbers = count()

    def build(*stages, base=None, **options):
        return SharingWorkbench(reward_stages, tmp_path / f"job-{next(numbers)}", base or model(), stages, **options)

    return build
