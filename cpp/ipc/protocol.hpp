// What the main process asks of a shard, and what the shard answers.
//
//   request = (kAdvance | kStream) slot:u32 (env:u32 Command modifiers:u8 value)*
//           | (kCall | kPost) method:value (env:u32 same_arguments:u8 [arguments:sized])*
//   reply   = (kWhole | kOne env:u32 seconds:f64) record* Effort
//   record  = row:u32 flags:u16 field*
//
// A request names its envs, so it can address any subset. A record names its row, and has one
// sized field for each flag from kStepped to kWarnings, in the order of the flags.
//
// A plain env's row is its own id. A game owns several rows, so its values are lists with an entry
// for each, and what concerns the whole game is in records that name the env and have kGame.
//
// A block owns several rows too, and has only such a record. Its actions and infos are whole
// columns, and the value of its kAbort is the step to report. Two of its fields differ:
//
//   kStepped = reward_type:u8 rewards:sized(f32* | f64*) terminated:u8* truncated:u8*
//   kResult  = first_row:u32 rows:u32 [was_reset:u8*]
#pragma once

#include <cstdint>

namespace fastenv {

enum class Request : std::uint8_t {
  kAdvance,  // One kWhole answers it.
  kCall,     // Likewise.
  kStream,   // One kOne answers for each env, as soon as that env is done.
  kPost,     // Nothing answers it.
};

enum class Reply : std::uint8_t { kWhole, kOne };

// The time that a shard spent on what a reply answers.
struct Effort {
  float seconds = 0;
  float reset_seconds = 0;  // A part of `seconds`.
};

enum class Autoreset : std::uint8_t { kNextStep, kSameStep, kDisabled };

enum class Command : std::uint8_t {
  kKeep,   // Show the last observation again or, if the value is (observation,), that one.
  kStep,   // The value is the action.
  kReset,  // The value is None or the keywords of the reset.
  kAbort,  // End the episode as truncated, without stepping. The value is (observation, info).
};

namespace modifier {
inline constexpr std::uint8_t kTruncate = 1U << 0U;   // This step reaches the time limit.
inline constexpr std::uint8_t kSendFinal = 1U << 1U;  // On an end, send the env's own observation.
inline constexpr std::uint8_t kThenReset = 1U << 2U;  // On an end, reset at once.
}  // namespace modifier

namespace flag {
inline constexpr std::uint16_t kTerminated = 1U << 0U;
inline constexpr std::uint16_t kTruncated = 1U << 1U;
inline constexpr std::uint16_t kReset = 1U << 2U;
inline constexpr std::uint16_t kStepped = 1U << 3U;    // The reward, as doubles.
inline constexpr std::uint16_t kOwnReward = 1U << 4U;  // The reward before a transform.
inline constexpr std::uint16_t kStepInfo = 1U << 5U;
inline constexpr std::uint16_t kFinalObservation = 1U << 6U;
inline constexpr std::uint16_t kResetInfo = 1U << 7U;
inline constexpr std::uint16_t kObjects = 1U << 8U;  // Observation leaves that are not arrays.
inline constexpr std::uint16_t kResult = 1U << 9U;   // What a call returned.
inline constexpr std::uint16_t kFailure = 1U << 10U;
inline constexpr std::uint16_t kWarnings = 1U << 11U;  // Warnings for the main process to raise.
inline constexpr std::uint16_t kAbsent = 1U << 12U;    // The seat is empty as its game begins.
inline constexpr std::uint16_t kGame = 1U << 13U;
}  // namespace flag

enum class Activity : std::uint8_t { kIdle, kStep, kReset, kCall };

// What a shard is doing. `ticket` changes with every env call, so that a stall can be seen.
struct Progress {
  static constexpr unsigned kEnvBits = 24;
  static Progress of(std::uint32_t ticket, std::uint32_t env, Activity activity) {
    return {.ticket = ticket,
            .env = env & ((1U << kEnvBits) - 1),
            .activity = static_cast<std::uint8_t>(activity)};
  }
  std::uint32_t ticket = 0;
  std::uint32_t env : kEnvBits = 0;
  std::uint32_t activity : 8 = 0;
};

}  // namespace fastenv
