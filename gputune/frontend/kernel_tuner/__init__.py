"""T1 problem files, as Kernel Tuner and KTT read them."""
