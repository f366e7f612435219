"""RTDOSE and RTPLAN."""
