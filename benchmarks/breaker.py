"""What the breaker buys in a full batch: python benchmarks/breaker.py MODEL"""

import sys

from turns import compare, make_engine

from tokenlift.protocol.request import Sampling

if __name__ == "__main__":
    samplings = Sampling(50, temperature=0.8, top_p=0.95), Sampling(50)
    sides = [(make_engine(sys.argv[1], method="none"), sampling) for sampling in samplings]
    print("greedy over sampled,", compare(sides, num_users=64, runs=3))
