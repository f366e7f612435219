"""Registration of a CT to V/Q SPECT, and lobar quantification."""
