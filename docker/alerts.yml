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
      - alert: HanMQQueueFallingBehind
        expr: hanmq_queue_oldest_age_seconds{queue!="dead-letter",temporary="false"} > 300 and hanmq_queue_ready_messages > 0
        for: 5m
        annotations:
          summary: The oldest message in {{ $labels.queue }} has waited over five minutes.
      - alert: HanMQDeadLetters
        expr: increase(hanmq_queue_published_messages_total{queue="dead-letter"}[10m]) > 0
        annotations:
          summary: Messages were dead-lettered. See `hanmq peek`.
      - alert: HanMQCorruptData
        expr: hanmq_queue_corrupt_messages_total > 0
        annotations:
          summary: Damaged messages were set aside in {{ $labels.queue }}.
