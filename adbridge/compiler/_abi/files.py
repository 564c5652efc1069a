"""The files in a job's folder, through which the two processes talk."""

JOB = "job.pickle"
ANSWER = "answer.pickle"
"""The job's result, or a `Refusal`. It is missing after a crash."""
STAGES = "stages"
"""A line for each stage that has begun, for the report of a crash."""
DUMP_VARIABLE = "ADBRIDGE_DUMP_IR"
"""The environment variable that names a folder for every stage's output."""
