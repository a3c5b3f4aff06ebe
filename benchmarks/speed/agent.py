"""The `agent` workload's tools and script. Whatever the model writes, both sides answer it with the next result."""

RESULTS = [f"Record {turn} of the ledger: {17 * turn + 4} units, paid in full." for turn in range(1, 10)]
AFTER_A_REPLY = "\n<|im_start|>user\n<tool_response>\n{}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
"""What Qwen2.5's chat template puts around a result, and so what TRL appends."""


def read_record(number: int) -> str:
    """Read one record of the ledger, which holds the facts that a question leaves out.

    Args:
        number: The record's place in the ledger, from 0.
    """
    return RESULTS[number]


def calculate(expression: str) -> str:
    """Evaluate an arithmetic expression exactly.

    Args:
        expression: Numbers, parentheses and the four basic operators.
    """
    raise NotImplementedError("The prompt offers this tool, but the script never calls it.")


TOOLS = [read_record, calculate]
