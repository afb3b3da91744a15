"""Dtypes and devices. Together with the memory plan, the only code that names a device."""
