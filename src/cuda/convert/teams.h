// Teams of threads, each of which has one block of values.
//
// threadIdx.y is the team and threadIdx.x its member. A team is a power of two up to a warp, and
// then shares its CTA with others, or else it is several whole warps, and alone.
#pragma once

#include "cuda/runtime.h"

namespace tightbit::cuda {

inline constexpr int kMaxTeam = 1024;

/// For that many teams, each of `team` threads.
inline Grid grid_of_teams(int64_t count, int team) {
  constexpr int kSmallTeamsThreads = 128;
  const int teams = team > kWarpSize ? 1 : kSmallTeamsThreads / team;
  return {ceil_div(count, teams), dim3(team, teams)};
}

}  // namespace tightbit::cuda
