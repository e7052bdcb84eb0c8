from pathlib import Path

import pytest

from onecard.pipeline.spec import Classifier, Job, Lora, Ppo, Reward, Sft


@pytest.mark.parametrize("settings", [Job, Lora, Classifier, Sft, Reward, Ppo])
def test_the_manual_describes_every_field_as_the_schema_does(settings):
    manual = (Path(__file__).parents[2] / "docs/jobs.md").read_text()
    for name, field in settings.model_fields.items():
        assert name == "kind" or any(f"{name}` |" in line and field.description in line for line in manual.splitlines())
