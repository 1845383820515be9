"""Restricting a file to the current user on Windows."""

import errno
import sys
from pathlib import Path


def restrict_to_owner(path: Path) -> None:
    """Do on Windows what mode 0o600 does elsewhere. Raises OSError if the ACL cannot be set."""
    if sys.platform == "win32":
        _set_owner_only_acl(path)


def _set_owner_only_acl(path: Path) -> None:
    """Windows ignores POSIX modes. A protected DACL inherits no entries from the directory."""
    import ntsecuritycon
    import win32api
    import win32security

    flags = win32security.DACL_SECURITY_INFORMATION | win32security.PROTECTED_DACL_SECURITY_INFORMATION
    try:
        token = win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32security.TOKEN_QUERY)
        user_sid, _ = win32security.GetTokenInformation(token, win32security.TokenUser)
        acl = win32security.ACL()
        acl.AddAccessAllowedAce(win32security.ACL_REVISION, ntsecuritycon.FILE_ALL_ACCESS, user_sid)
        win32security.SetNamedSecurityInfo(
            str(path), win32security.SE_FILE_OBJECT, flags, None, None, acl, None
        )
    except win32api.error as error:
        raise OSError(errno.EPERM, f"access cannot be restricted to its owner ({error.strerror})") from error
