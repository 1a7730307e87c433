; A stage that calls libraries. One thread enters it.
;
; A library that is called within a team would find its own threads taken, or run on one. So the
; table pauses at each call: all threads leave the runner, this one makes the call, and a new team
; goes on from the registers that the last one left. Names in capitals come from calls.py.

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; `state` holds the frame's address, and then the registers.
define internal void @resume(ptr %state) {
  %frame = load ptr, ptr %state
  %registers = getelementptr i64, ptr %state, i64 1
  call i64 @pullback_run(ptr %frame, ptr @table, ptr %registers, $LENGTHS)
  ret void
}

define internal i64 @word(ptr %words, i64 %position) {
  %place = getelementptr i64, ptr %words, i64 %position
  %word = load i64, ptr %place
  ret i64 %word
}

define internal ptr @address(ptr %words, i64 %position) {
  %place = getelementptr i64, ptr %words, i64 %position
  %address = load ptr, ptr %place
  ret ptr %address
}

define i64 @$SYMBOL(ptr %frame) {
entry:
  %state = alloca { i64, [$REGISTER_BYTES x i8] }, align 8
  store ptr %frame, ptr %state
  %registers = getelementptr i64, ptr %state, i64 1
  %addresses = getelementptr i64, ptr %registers, i64 $ADDRESSES
  call void @llvm.memcpy.p0.p0.i64(ptr %registers, ptr @initial, i64 $REGISTER_BYTES, i1 false)
  %joined = getelementptr i64, ptr %frame, i64 $JOINED
  %distance = call i64 @word(ptr %frame, i64 $FIRST_THREAD)
  %left = getelementptr i8, ptr %frame, i64 %distance
  %threads = call i64 @word(ptr %frame, i64 $THREADS)
  %links = call ptr @address(ptr %frame, i64 $LINKS)
  %failure = getelementptr i64, ptr %links, i64 $FAILURE
  %latest = getelementptr i64, ptr %links, i64 $LATEST
  br label %next
next:
  store i64 0, ptr %joined
  %tasks = call i64 @word(ptr %registers, i64 $TASKS)
  %has_tasks = icmp sgt i64 %tasks, 1
  %has_threads = icmp sgt i64 %threads, 1
  %is_shared = and i1 %has_tasks, %has_threads
  br i1 %is_shared, label %team, label %alone
team:
  %parallel = call ptr @address(ptr %links, i64 $PARALLEL)
  %count = trunc i64 %threads to i32
  call void %parallel(ptr @resume, ptr %state, i32 %count, i32 0)
  br label %paused
alone:
  call void @resume(ptr %state)
  br label %paused
paused:
  call void @llvm.memcpy.p0.p0.i64(ptr %registers, ptr %left, i64 $REGISTER_BYTES, i1 false)
  %position = call i64 @word(ptr %registers, i64 $RESUME)
  %is_finished = icmp eq i64 %position, 0
  %team_failure = load i64, ptr %failure
  %has_team_failed = icmp ne i64 %team_failure, 0
  %is_over = or i1 %is_finished, %has_team_failed
  br i1 %is_over, label %return, label %call
call:
  %callee = call i64 @word(ptr %registers, i64 $CALLEE)
  store i64 %callee, ptr %latest
  %pair = getelementptr [2 x i64], ptr %links, i64 %callee
  %callees = getelementptr i64, ptr %pair, i64 $CALLEES
  %function = call ptr @address(ptr %callees, i64 0)
  %context = call ptr @address(ptr %callees, i64 1)
  %scratch = call ptr @address(ptr %links, i64 $SCRATCH)
  %message = call ptr %function(ptr %context, ptr %addresses, ptr %scratch)
  %has_failed = icmp ne ptr %message, null
  br i1 %has_failed, label %failed, label %called
called:
  ; A callee in Python sets the word itself.
  %raised = load i64, ptr %failure
  %has_raised = icmp ne i64 %raised, 0
  br i1 %has_raised, label %return, label %next
failed:
  store ptr %message, ptr %failure
  br label %return
return:
  ret i64 0
}
