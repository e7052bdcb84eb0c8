"""The one error that is shown to users as it is."""


class JobError(Exception):
    """A job, file or model cannot be used. The message names the cause and the remedy."""
