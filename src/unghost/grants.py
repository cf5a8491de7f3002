"""How PostgreSQL refuses a function or a view, as a hosted server may, and the grant that lifts the refusal."""

import re

# The SQLSTATEs insufficient_privilege, feature_not_supported, undefined_function, undefined_table and
# object_not_in_prerequisite_state. Aurora gives the last for functions of the WAL.
REFUSALS = ("42501", "0A000", "42883", "42P01", "55000")

_DENIED = re.compile(r"permission denied for (?:function (\w+)|(?:view|table) (pg_\w+))")


def explained(refusal: str, role: str) -> str:
    """Return the server's message, followed by the grant that it calls for, if any does."""
    if not (denied := _DENIED.fullmatch(refusal)):
        return refusal
    function, view = denied.groups()
    if function and re.fullmatch(r"pg_(try_)?advisory_\w+(?<!_all)", function):  # Each has two signatures.
        function = f"{function}(bigint), {function}(integer, integer)"
    elif function == "current_setting":
        function = f"{function}(text), {function}(text, boolean)"
    right = f"EXECUTE ON FUNCTION {function}" if function else f"SELECT ON {view}"
    grantee = role.replace('"', '""')
    return f'{refusal} (to allow it: GRANT {right} TO "{grantee}")'
