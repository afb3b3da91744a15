"""`python -m train_utils.doctor`: does this machine compute what a CPU computes in fp32, and how fast?"""
