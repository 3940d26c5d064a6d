/* Tracks a point from noisy readings, a block at a time. It needs no Python, and no torch. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kalman.h"

enum { kBlocks = 80, kSteps = 256 };

static double noise(void) { return (double)rand() / RAND_MAX * 2 - 1; }

int main(void) {
  float mean[4] = {0}, covariance[4][4] = {{100}, {0, 100}, {0, 0, 100}, {0, 0, 0, 100}};
  float path[kSteps][2], readings[kSteps][2], positions[kSteps][2];
  double read_error = 0, filtered_error = 0;
  void *workspace = aligned_alloc(64, kalman_workspace_bytes(kSteps));

  for (int block = 0; block < kBlocks; ++block) {
    for (int step = 0; step < kSteps; ++step) {
      const double angle = (block * kSteps + step) * 0.005;
      path[step][0] = 10 * cos(angle), path[step][1] = 10 * sin(2 * angle);
      for (int axis = 0; axis < 2; ++axis) readings[step][axis] = path[step][axis] + noise();
    }
    const int code = kalman_run(NULL, workspace, kSteps, mean, covariance[0], readings[0], 0.58, positions[0]);
    if (code != 0) {
      fprintf(stderr, "%s\n", kalman_error(code));
      return 1;
    }
    for (int step = 0; step < kSteps; ++step) {
      read_error += hypot(readings[step][0] - path[step][0], readings[step][1] - path[step][1]);
      filtered_error += hypot(positions[step][0] - path[step][0], positions[step][1] - path[step][1]);
    }
  }
  printf("mean error: %.2f as read, %.2f filtered\n", read_error / (kBlocks * kSteps), filtered_error / (kBlocks * kSteps));
  free(workspace);
  return 0;
}
