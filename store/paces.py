"""How a card's measured steps compare with the planner's guesses, which corrects its next ones."""

import statistics
from dataclasses import dataclass

from sqlalchemy import select

from onecard.pipeline.spec import STAGE_KINDS
from onecard.store.database import Database
from onecard.store.tables import JobRow, StageRow

RECENT_STAGES = 9


@dataclass(frozen=True)
class Paces:
    database: Database

    def assign(self, job_id: str, index: int, card_name: str) -> None:
        """This stage's pace counts for that card."""
        with self.database.write.begin() as session:
            stage = session.get_one(StageRow, (job_id, index))
            if stage.card != card_name:
                stage.card, stage.pace = card_name, None

    def of(self, card_name: str) -> dict[str, float]:
        """By stage kind. A median, so that one stage that shared the card with a game does not count."""
        query = (
            select(StageRow.pace)
            .join(JobRow)
            .where(StageRow.card == card_name, StageRow.pace.is_not(None))
            .order_by(JobRow.number.desc(), StageRow.index.desc())
            .limit(RECENT_STAGES)
        )
        with self.database.read() as session:
            found = {kind: session.scalars(query.where(StageRow.kind == kind)).all() for kind in STAGE_KINDS}
        return {kind: statistics.median(filter(None, paces)) for kind, paces in found.items() if any(paces)}
