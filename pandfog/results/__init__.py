"""What a measured scan becomes: NIfTI masks, a JSON report, a page and DICOM objects."""
