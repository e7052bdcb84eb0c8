"""The errors that are shown to users as they are."""


class JobError(Exception):
    """A job, file or model cannot be used. The message names the cause and the remedy."""


class OutOfMemory(JobError):
    """No plan is small enough for what the device has free."""
