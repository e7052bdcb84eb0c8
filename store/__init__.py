"""Tables, the job state machine and files on disk. The only code that holds SQL."""
