"""What is checked and forecast before the first step. Nothing here changes what is trained."""
