groups:
  - name: hanmq
    rules:
      - alert: HanMQHasNoActiveBroker
        expr: absent(hanmq_role{role="active"} == 1)
        for: 1m
        annotations:
          summary: No broker is active, or none can be scraped.
      - alert: HanMQStorageFull
        expr: hanmq_storage_full == 1
        annotations:
          summary: Publishes are refused because the disk is full.
      - alert: HanMQQueueInTrouble
        expr: max by (queue) (hanmq_queue_status{status=~"full|stuck|failing|losing"})
        for: 2m
        annotations:
          summary: The queue {{ $labels.queue }} is full, stuck, failing or losing messages. `hanmq queues` says why.
      # Name here too any queue that is another's `dead_letter`.
      - alert: HanMQQueueFallingBehind
        expr: max by (queue) (hanmq_queue_status{status=~"no_consumer|slow",queue!="dead-letter"})
        for: 10m
        annotations:
          summary: Messages pile up in {{ $labels.queue }}, which has no consumer or too few.
      # A queue shows only one status, so `no_consumer` can hide its losses, and `paused` that it is full.
      - alert: HanMQMessagesDropped
        expr: max by (queue) (increase(hanmq_queue_dropped_messages_total{temporary="false"}[10m])) > 0
        annotations:
          summary: The queue {{ $labels.queue }} has discarded messages.
      - alert: HanMQQueueLeftPaused
        expr: max by (queue) (hanmq_queue_status{status="paused"}) and on (queue) hanmq_queue_ready_messages > 0
        for: 10m
        annotations:
          summary: Messages wait in {{ $labels.queue }}, which is paused.
      - alert: HanMQDeadLetters
        expr: increase(hanmq_queue_dead_lettered_messages_total[10m]) > 0 or increase(hanmq_unroutable_messages_total[10m]) > 0
        annotations:
          summary: Messages were dead-lettered. See `hanmq peek`.
      - alert: HanMQCorruptData
        expr: hanmq_queue_corrupt_messages_total > 0
        annotations:
          summary: Damaged messages were set aside in {{ $labels.queue }}.
