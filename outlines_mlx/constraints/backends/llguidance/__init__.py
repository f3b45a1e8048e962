"""llguidance, the default backend, and every workaround for it.

Each workaround has a test in `test_llguidance_workarounds.py` that fails once it is needless.
"""
