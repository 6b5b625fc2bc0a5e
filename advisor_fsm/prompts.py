"""Ready prompts, and every sentence that the library itself puts before a model."""

EXECUTOR = """\
You have an `advisor` tool that brings in a stronger model. It reads the whole conversation, so \
the call takes no input. Look around first, so that it has facts to work with. Then consult it:
- before you commit to an approach;
- when you are stuck, or results keep surprising you;
- before you declare the work done, once the work is saved.
Skip it for steps that are routine. Follow its advice unless you hold evidence against it. If you \
do, set out the conflict and consult it again."""

HAIKU_EXECUTOR = f"""\
{EXECUTOR}

Consulting is part of the job, however simple the task looks. Call `advisor` before your first \
change to anything, and again before your final answer. If in doubt, call it."""

BREVITY = "(To the advisor: give only the next steps and the main risk, in 100 words or fewer.)"

CONSULT_NOW = "Call the advisor tool now, before you go on."
CONTINUE = "Continue from where you stopped."
INTERRUPTED = "The turn was interrupted before this tool returned a result."
MISSING_RESULT = "No result was recorded for this call. It may or may not have run."
FAILED = "The tool failed and gave no message."
FAILED_WITH = "The tool failed, and gave this:"
LEFT_OUT = "[This {kind} was left out, because it {why}.]"

ADVICE_LABEL = "[Advice from the advisor]\n"
SUMMARY_LABEL = "[Summary of the conversation so far]\n"
SYSTEM_LABEL = "[Instruction from the system]\n"
RESULT_LABEL = "[Result of the tool call {id}]"
ERROR_LABEL = "[Error from the tool call {id}]"
SWITCH_LABEL = "[Tool change] "
SWITCHED_OFF = SWITCH_LABEL + (
    "The tool {name} is switched off. Unless it is added again, do not call it, and disregard any "
    "instruction to use it."
)
GONE_TOOL = "[The tool {name} is no longer available.]"
